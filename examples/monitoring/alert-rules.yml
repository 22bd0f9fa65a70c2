# Prometheus alert rules for what `piste supervise --listen` serves at /metrics.
# Name this file under rule_files. Raise the limit for lag above your longest flushinterval.
groups:
  - name: piste
    rules:
      - alert: PisteMetricsMissing
        expr: absent(piste_up)
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: No metrics come from piste
          description: Check that piste supervise --listen runs, and that Prometheus reaches it.

      - alert: PisteProcessDown
        expr: piste_up == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.process }} {{ $labels.id }} is not running"
          description: "piste status says why. Then run piste run process={{ $labels.process }} id={{ $labels.id }}"

      - alert: PisteTableSuspended
        expr: piste_suspended_tables > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "apply {{ $labels.id }} has suspended {{ $value }} tables"
          description: piste status gives the cause, and the command that fixes it.

      - alert: PisteProcessUnhealthy
        expr: piste_healthy == 0 and piste_up == 1 and piste_suspended_tables == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.process }} {{ $labels.id }} needs an operator"
          description: piste status gives the cause.

      - alert: PisteBehind
        expr: piste_lag_seconds > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.process }} {{ $labels.id }} is {{ $value | humanizeDuration }} behind"

      - alert: PisteDiskFilling
        expr: piste_disk_full_seconds < 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "capture {{ $labels.id }} will pause for lack of disk in {{ $value | humanizeDuration }}"
          description: piste status names the apply that holds the trail.

      - alert: PisteSourceWillPurge
        expr: piste_purge_seconds < 21600 and piste_purge_seconds < piste_lag_seconds
        labels: { severity: critical }
        annotations:
          summary: "SQL Server may purge changes that capture {{ $labels.id }} has not read in {{ $value | humanizeDuration }}"

      - alert: PisteSlotLarge
        expr: piste_slot_retained_bytes > 10 * 2^30 or piste_slot_retained_bytes > piste_slot_safe_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "PostgreSQL keeps {{ $value | humanize1024 }}B of WAL for capture {{ $labels.id }}"

      - alert: PisteSlotLost
        expr: piste_slot_lost == 1
        labels: { severity: critical }
        annotations:
          summary: "PostgreSQL has given up the slot of capture {{ $labels.id }}"
          description: "Run piste reload process=capture id={{ $labels.id }} table=%.%"
