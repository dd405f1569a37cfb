apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lossd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lossd
  jobLabel: app.kubernetes.io/name # the dashboard and the alerts select job="lossd"
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: instance
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
