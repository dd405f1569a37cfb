# Stateless replicas on CPUs. Run ../create-secrets first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lossd
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: lossd
      app.kubernetes.io/component: stateless
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - network-policy.yaml
images:
  - name: lossd
    newName: lossd # where you pushed it
    newTag: cpu
