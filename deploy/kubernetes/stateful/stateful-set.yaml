# Turns the Deployment into a StatefulSet with the same pod.
- { op: replace, path: /kind, value: StatefulSet }
- { op: remove, path: /spec/strategy }
- { op: replace, path: /spec/replicas, value: 1 }
- { op: add, path: /spec/serviceName, value: lossd-stateful }
- op: add
  path: /spec/volumeClaimTemplates
  value:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: { name: state, mountPath: /var/lib/lossd }
# A named server saves its parameters when it stops. The image's LOSSD_STATE_DIR is on that volume.
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: { name: LOSSD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
# The checkpoint is written after the drain.
- { op: replace, path: /spec/template/spec/terminationGracePeriodSeconds, value: 300 }
