# Scraping, alerts and the dashboard, for a cluster with the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lossd
resources:
  - pod-monitor.yaml
  - prometheus-rule.yaml
  - ../../grafana
