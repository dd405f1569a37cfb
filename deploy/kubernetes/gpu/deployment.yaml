apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossd
spec:
  strategy:
    rollingUpdate: # needs no spare GPU
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: lossd
          env:
            - name: LOSSD_DEVICE # so that the CPU image fails here, and does not leave the GPU idle
              value: cuda
          resources:
            limits:
              cpu: "8"
              memory: 32Gi
              nvidia.com/gpu: "1"
