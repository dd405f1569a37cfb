apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: lossd
spec:
  scaleTargetRef:
    name: lossd
  minReplicaCount: 2
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      # Queue time grows much faster than load, so steps in proportion to it would overshoot.
      behavior:
        scaleUp:
          policies:
            - { type: Percent, value: 50, periodSeconds: 120 }
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - { type: Pods, value: 1, periodSeconds: 120 }
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "5"
        # A call's mean time in the queue, in milliseconds. Without calls it is 0.
        query: |
          1000 * sum(rate(lossd_queue_seconds_sum{namespace="lossd", component="stateless"}[2m]))
            / (sum(rate(lossd_queue_seconds_count{namespace="lossd", component="stateless"}[2m])) > 0)
            or vector(0)
