# Servers that each hold a share of every large parameter. A pod's ordinal is its shard's index.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../stateful
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/component: shard
patches:
  - target: { kind: StatefulSet }
    path: stateful-set.yaml
  # A shard's name must lead to it while it restores its parameters, since no other can take its calls.
  - target: { kind: Service }
    patch: |-
      - { op: add, path: /spec/publishNotReadyAddresses, value: true }
  - target: { labelSelector: app.kubernetes.io/name=lossd }
    patch: |-
      - { op: replace, path: /metadata/name, value: lossd-shards }
replacements:
  - source: { kind: StatefulSet, fieldPath: spec.replicas }
    targets:
      - select: { kind: StatefulSet }
        fieldPaths: ["spec.template.spec.containers.0.env.[name=LOSSD_SHARD].value"]
        options: { delimiter: /, index: 1 }
