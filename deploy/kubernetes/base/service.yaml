# Headless: its name gives every ready pod's address, and the client spreads its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: lossd
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc }
