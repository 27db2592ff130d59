# The host names are those of scripts/docker/compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
  external_labels:
    # Where your copy of docs/ can be read, with no slash at the end. Runbook links start with it.
    larder_docs: docs

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # The rules and the dashboard use this job name. List every instance's admin address.
  - job_name: larder
    static_configs:
      - targets: ["larder:8081"]
