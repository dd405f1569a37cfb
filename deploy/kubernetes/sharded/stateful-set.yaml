# The number of shards. Change it here, and not with `kubectl scale`, since each pod is told it.
- { op: replace, path: /spec/replicas, value: 4 }
- { op: replace, path: /spec/serviceName, value: lossd-shards }
# A job needs all of them, and ends when one restarts. So they start together, and an update waits for you.
- { op: add, path: /spec/podManagementPolicy, value: Parallel }
- { op: add, path: /spec/updateStrategy, value: { type: OnDelete } }
# Half an hour to restore its rows at the start, and to save them at the end.
- { op: replace, path: /spec/template/spec/containers/0/startupProbe/failureThreshold, value: 900 }
- { op: replace, path: /spec/template/spec/terminationGracePeriodSeconds, value: 1800 }
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: { name: ORDINAL, valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } } }
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: { name: LOSSD_SHARD, value: $(ORDINAL)/REPLICAS }
