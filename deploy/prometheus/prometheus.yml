# Scrapes a coordinator and its agents. The rules and the Grafana dashboard need these job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # In a cluster, list each coordinator, and not a load balancer in front of them.
  - job_name: allot-coordinator
    # With tokens:
    # authorization: {credentials_file: /etc/prometheus/allot-read-token}
    static_configs:
      - targets: ['127.0.0.1:7400']

  # Each agent's --metrics-listen address, which needs no token, or else its --listen address.
  - job_name: allot-agent
    static_configs:
      - targets: ['127.0.0.1:7401']
