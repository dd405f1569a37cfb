# The base with as many replicas as keep the queue short. The cluster needs KEDA and ../monitoring.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lossd
resources:
  - ../base # or ../gpu
  - scaled-object.yaml
patches:
  # Or each `kubectl apply` would undo the autoscaler's choice.
  - target: { kind: Deployment }
    patch: "- { op: remove, path: /spec/replicas }"
