# The base with a GPU for each replica. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: deployment.yaml
images:
  - name: (.*/)?lossd # wherever the base says it is
    newTag: cuda
