# prometheus --config.file examples/monitoring/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: vllm
    static_configs:
      - targets: ["127.0.0.1:8000"]
        # Give this label to the servers whose method has graph_, so that an alert fires if one lacks our metrics.
        labels: {drafter: graph-proposer}
