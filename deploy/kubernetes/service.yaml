apiVersion: v1
kind: Service
metadata:
  name: jetstream-ingest
spec:
  # The metrics and the status page matter most while a pod is not ready.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 9464, targetPort: http}
