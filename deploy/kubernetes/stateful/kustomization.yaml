# One named server with a volume, for trainable parameters. It runs beside the stateless replicas or alone.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base # or ../gpu
nameSuffix: -stateful
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: stateful
patches:
  - target: { kind: Deployment }
    path: stateful-set.yaml
