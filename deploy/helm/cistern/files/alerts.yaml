# Prometheus rules for servers that are scraped as the job "cistern". The chart rewrites that, and
# the metrics' prefix, for its release. docs/monitoring.md says what to do about each.
groups:
  - name: cistern
    rules:
      - alert: CisternBlocksHeldWhileIdle
        expr: |
          (
            sum without (state) (cistern_kv_blocks{job="cistern", state=~"in_use|releasing"}) > 0
            or sum without (rank) (cistern_worker_sequences{job="cistern"}) > 0
          )
          and cistern_num_requests_running{job="cistern"} == 0
          and cistern_num_requests_waiting{job="cistern"} == 0
          and rate(cistern_steps_total{job="cistern"}[2m]) == 0
          and ignoring (state) cistern_server_state{job="cistern", state="serving"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no requests, but still holds blocks or sequences."

      - alert: CisternSlowRelease
        expr: |
          histogram_quantile(0.9, rate(cistern_release_latency_seconds_bucket{job="cistern"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the releases on {{ $labels.instance }} take over a second."

      - alert: CisternWorkersRestarted
        expr: |
          increase(cistern_worker_restarts_total{job="cistern"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.instance }} were restarted after a fault."

      - alert: CisternMemoryOverPlan
        expr: |
          sum without (process) (cistern_memory_resident_bytes{job="cistern"})
          > sum without (part) (cistern_memory_planned_bytes{job="cistern", device=""})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has more memory resident than it planned."

      - alert: CisternQueueGrowing
        expr: |
          cistern_num_requests_waiting{job="cistern"} > 10
          and deriv(cistern_num_requests_waiting{job="cistern"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} has been growing for ten minutes."

      # A queue that is full has stopped growing.
      - alert: CisternOverloaded
        expr: |
          rate(cistern_requests_rejected_total{job="cistern", reason="overloaded"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been turning requests away for ten minutes."

      - alert: CisternRequestsFailing
        expr: |
          increase(cistern_request_failure_total{job="cistern", reason="error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests that {{ $labels.instance }} had accepted ended in an error."

      - alert: CisternNoProgress
        expr: |
          cistern_num_requests_running{job="cistern"} + cistern_num_requests_waiting{job="cistern"} > 0
          and rate(cistern_steps_total{job="cistern"}[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests, but takes no steps."

      - alert: CisternWithoutWorkers
        expr: |
          cistern_server_state{job="cistern", state="recovering"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not had its workers back for five minutes."

      # A scheduler that gave up on a remote worker is restarted, and then waits for it here.
      - alert: CisternStuckStarting
        expr: |
          cistern_server_state{job="cistern", state="starting"} == 1
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been waiting for its workers for twenty minutes."

      - alert: CisternStuckDraining
        expr: |
          cistern_server_state{job="cistern", state="draining"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has refused requests for ten minutes while it drains."

      # Each restart resets the counters, and the waits of the alerts above.
      - alert: CisternKeepsRestarting
        expr: |
          changes(cistern_start_time_seconds{job="cistern"}[1h]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has restarted three times in an hour."

      - alert: CisternReplicaDown
        expr: |
          up{job="cistern"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered Prometheus for half an hour."

      # With no pod there is no `up` at all. Both halves give the same labels, so pods that come
      # and go do not restart the wait.
      - alert: CisternDown
        expr: |
          max by (job, namespace) (up{job="cistern"}) == 0 or absent(up{job="cistern"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No server of {{ $labels.job }} answers Prometheus."
