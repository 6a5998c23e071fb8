apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jetstream-ingest
spec:
  minAvailable: 1
  # A leader is not ready while ClickHouse is down, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: jetstream-ingest}
