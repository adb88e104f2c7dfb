# promtool test rules docker/prometheus/rules_test.yml
rule_files:
  - rules.yml

tests:
  - name: two replicas with one condition raise one alert
    interval: 1m
    input_series:
      - series: gearsync_condition{instance="a", id="hub", connection="Hub", destination="Prod", code="stale"}
        values: 0 1x10
      - series: gearsync_condition{instance="b", id="hub", connection="Hub", destination="Prod", code="stale"}
        values: 0 1x10
      - series: gearsync_condition{instance="a", id="hub", connection="Hub", destination="Prod", code="changes_blocked"}
        values: 0x4 1x5
    alert_rule_test:
      - alertname: GearsyncChartIsWrong
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, id: hub, connection: Hub, destination: Prod, code: stale}
            exp_annotations: {summary: "stale: Hub Prod", runbook: "docs/runbook.md#stale"}
      - alertname: GearsyncNeedsReview
        eval_time: 4m
        exp_alerts: []
      - alertname: GearsyncNeedsReview
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, id: hub, connection: Hub, destination: Prod, code: changes_blocked}
            exp_annotations: {summary: "changes_blocked: Hub Prod", runbook: "docs/runbook.md#changes_blocked"}

  - name: the service is down only when every replica is
    interval: 1m
    input_series:
      - series: up{job="gearsync", instance="a"}
        values: 0x20
      - series: up{job="gearsync", instance="b"}
        values: 1x9 0x10
    alert_rule_test:
      - alertname: GearsyncIsDown
        eval_time: 9m
        exp_alerts: []
      - alertname: GearsyncIsDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gearsync replica can be scraped. It is down, or rejects the token.
              runbook: docs/runbook.md#no-heartbeat

  - name: a service with no connection is an alert
    interval: 1m
    input_series:
      - series: gearsync_state_up
        values: 1x40
      - series: gearsync_stale{id="hub"}
        values: _x20 0x20
    alert_rule_test:
      - alertname: GearsyncMonitorsNothing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: gearsync has no active connection. All are paused, or none has been triggered.
              runbook: docs/runbook.md#no-heartbeat
      - alertname: GearsyncMonitorsNothing
        eval_time: 25m
        exp_alerts: []
