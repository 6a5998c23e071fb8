apiVersion: 1
providers:
  - {name: jetstream-ingest, type: file, options: {path: /etc/grafana/dashboards}}
