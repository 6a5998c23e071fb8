apiVersion: v1
kind: ServiceAccount
metadata:
  name: jetstream-ingest
  annotations:
    # Workload Identity: the Google service account that may use the bucket.
    iam.gke.io/gcp-service-account: jetstream-ingest@your-project.iam.gserviceaccount.com
