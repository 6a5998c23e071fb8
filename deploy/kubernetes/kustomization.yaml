apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: jetstream-ingest
labels:
  - pairs: {app.kubernetes.io/name: jetstream-ingest}
    includeSelectors: true
resources:
  - deployment.yaml
  - service.yaml
  - service-account.yaml
  - disruption-budget.yaml
  # With the Prometheus operator, add pod-monitor.yaml. Without it, the pods' annotations ask for scraping.
images:
  # Where you pushed the Dockerfile's slim target.
  - {name: jetstream-ingest, newName: registry.example.com/jetstream-ingest, newTag: slim}
configMapGenerator:
  # Its name changes with its content, so a change of settings rolls the pods.
  - name: jetstream-ingest
    files: [config.toml]
