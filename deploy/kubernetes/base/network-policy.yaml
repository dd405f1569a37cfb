apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lossd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lossd
  policyTypes: [Ingress, Egress] # with no rule for egress, since the server calls nobody
  ingress:
    # Workers, in namespaces with this label. `lossd status` and `lossd bench` read the metrics too.
    - from:
        - namespaceSelector:
            matchLabels:
              lossd-client: "true"
      ports:
        - port: grpc
        - port: metrics
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
