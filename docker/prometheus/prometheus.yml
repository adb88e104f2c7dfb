# Scrapes the Compose service. `token` is a file beside this one that holds API_READ_TOKEN.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: gearsync
    authorization:
      credentials_file: token
    static_configs:
      - targets: ["gearsync:8080"]
