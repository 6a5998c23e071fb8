apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: jetstream-ingest
spec:
  jobLabel: app.kubernetes.io/name # the alerts expect job="jetstream-ingest"
  selector:
    matchLabels: {app.kubernetes.io/name: jetstream-ingest}
  podMetricsEndpoints:
    - {port: http, interval: 15s}
