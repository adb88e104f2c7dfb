# Every replica exports the same conditions, except store_unavailable, so `max by` drops `instance`.
groups:
  - name: gearsync
    rules:
      - alert: GearsyncChartIsWrong
        expr: >
          max by (id, connection, destination, code) (
            gearsync_condition{code!~"changes_blocked|daily_sync_overdue"}
          ) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.code }}: {{ $labels.connection }} {{ $labels.destination }}"
          runbook: "docs/runbook.md#{{ $labels.code }}"

      - alert: GearsyncNeedsReview
        expr: >
          max by (id, connection, destination, code) (
            gearsync_condition{code=~"changes_blocked|daily_sync_overdue"}
          ) == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.code }}: {{ $labels.connection }} {{ $labels.destination }}"
          runbook: "docs/runbook.md#{{ $labels.code }}"

      - alert: GearsyncIsDown
        expr: absent(up{job="gearsync"} == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No gearsync replica can be scraped. It is down, or rejects the token.
          runbook: docs/runbook.md#no-heartbeat

      - alert: GearsyncMonitorsNothing
        expr: max(gearsync_state_up) == 1 unless on () gearsync_stale
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: gearsync has no active connection. All are paused, or none has been triggered.
          runbook: docs/runbook.md#no-heartbeat
