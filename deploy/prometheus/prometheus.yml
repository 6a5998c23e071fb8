global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  # The alerts take the replicas of one job to be one pipeline. List each replica, not a load balancer.
  - job_name: jetstream-ingest
    static_configs:
      - targets: ["ingest:9464"]
