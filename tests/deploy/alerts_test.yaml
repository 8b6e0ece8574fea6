# For `promtool test rules`. In each test the server "bad" has the fault, and the others only look
# as if they might. a+bxn is a, then n steps of b.
rule_files: [../../deploy/helm/cistern/files/alerts.yaml]

tests:
  - name: blocks held while idle
    interval: 1m
    input_series:
      - {series: 'cistern_kv_blocks{job="cistern", instance="bad", state="releasing"}', values: 3x10 0x10}
      - {series: 'cistern_worker_sequences{job="cistern", instance="bad", rank="1"}', values: 0x14 1x5}
      - {series: 'cistern_num_requests_running{job="cistern", instance="bad"}', values: 0x20}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="bad"}', values: 0x20}
      - {series: 'cistern_steps_total{job="cistern", instance="bad"}', values: 9x20}
      - {series: 'cistern_server_state{job="cistern", instance="bad", state="serving"}', values: 1x20}
      - {series: 'cistern_kv_blocks{job="cistern", instance="bad", state="cached"}', values: 50x20}

      # Each scrape falls between one request's end and its release.
      - {series: 'cistern_kv_blocks{job="cistern", instance="serial", state="releasing"}', values: 3x20}
      - {series: 'cistern_num_requests_running{job="cistern", instance="serial"}', values: 0x20}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="serial"}', values: 0x20}
      - {series: 'cistern_steps_total{job="cistern", instance="serial"}', values: 0+90x20}
      - {series: 'cistern_server_state{job="cistern", instance="serial", state="serving"}', values: 1x20}

      # The last that a dead worker said.
      - {series: 'cistern_worker_sequences{job="cistern", instance="lost", rank="0"}', values: 4x20}
      - {series: 'cistern_num_requests_running{job="cistern", instance="lost"}', values: 0x20}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="lost"}', values: 0x20}
      - {series: 'cistern_steps_total{job="cistern", instance="lost"}', values: 9x20}
      - {series: 'cistern_server_state{job="cistern", instance="lost", state="serving"}', values: 0x20}
    alert_rule_test:
      - {alertname: CisternBlocksHeldWhileIdle, eval_time: 2m}
      - alertname: CisternBlocksHeldWhileIdle
        eval_time: 5m
        exp_alerts: &held
          - exp_labels: &critical {job: cistern, instance: bad, severity: critical}
            exp_annotations: {summary: "bad has no requests, but still holds blocks or sequences."}
      - {alertname: CisternBlocksHeldWhileIdle, eval_time: 14m}
      - {alertname: CisternBlocksHeldWhileIdle, eval_time: 18m, exp_alerts: *held}

  - name: slow release
    interval: 1m
    input_series:
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="bad", le="1"}', values: 0+80x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="bad", le="5"}', values: 0+100x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="seldom", le="1"}', values: 0+95x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="seldom", le="5"}', values: 0+100x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="seldom", le="+Inf"}', values: 0+100x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="idle", le="1"}', values: 0x20}
      - {series: 'cistern_release_latency_seconds_bucket{job="cistern", instance="idle", le="+Inf"}', values: 7x20}
    alert_rule_test:
      - {alertname: CisternSlowRelease, eval_time: 9m}
      - alertname: CisternSlowRelease
        eval_time: 12m
        exp_alerts:
          - exp_labels: &warning {job: cistern, instance: bad, severity: warning}
            exp_annotations: {summary: A tenth of the releases on bad take over a second.}

  - name: restarts
    interval: 1m
    input_series:
      - {series: 'cistern_worker_restarts_total{job="cistern", instance="bad"}', values: 0x4 1x25}
      - {series: 'cistern_worker_restarts_total{job="cistern", instance="replaced"}', values: 3x4 0x25}
      - {series: 'cistern_worker_restarts_total{job="other", instance="bad"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: CisternWorkersRestarted, eval_time: 4m}
      - alertname: CisternWorkersRestarted
        eval_time: 6m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: The workers of bad were restarted after a fault.}
      - {alertname: CisternWorkersRestarted, eval_time: 25m}

  - name: memory over plan, where a GPU's parts are no excuse
    interval: 1m
    input_series:
      - {series: 'cistern_memory_resident_bytes{job="cistern", instance="bad", process="scheduler"}', values: 40 41}
      - {series: 'cistern_memory_resident_bytes{job="cistern", instance="bad", process="worker0"}', values: 60 60}
      - {series: 'cistern_memory_planned_bytes{job="cistern", instance="bad", part="runtime"}', values: 70 70}
      - {series: 'cistern_memory_planned_bytes{job="cistern", instance="bad", part="books"}', values: 30 30}
      - {series: 'cistern_memory_planned_bytes{job="cistern", instance="bad", part="weights", device="cuda:0"}', values: 900 900}
    alert_rule_test:
      - {alertname: CisternMemoryOverPlan, eval_time: 0m}
      - alertname: CisternMemoryOverPlan
        eval_time: 1m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: bad has more memory resident than it planned.}

  - name: queue growth
    interval: 1m
    input_series:
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="bad"}', values: 20+5x20}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="steady"}', values: 50x20}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="burst"}', values: 0 900-40x19}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="short"}', values: 0+0.5x20}
    alert_rule_test:
      - {alertname: CisternQueueGrowing, eval_time: 9m}
      - alertname: CisternQueueGrowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: The queue of bad has been growing for ten minutes.}

  - name: no progress
    interval: 1m
    input_series:
      - {series: 'cistern_num_requests_running{job="cistern", instance="bad"}', values: 0x10}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="bad"}', values: 2x10}
      - {series: 'cistern_steps_total{job="cistern", instance="bad"}', values: 0+9x3 27x6}
      - {series: 'cistern_num_requests_running{job="cistern", instance="idle"}', values: 0x10}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="idle"}', values: 0x10}
      - {series: 'cistern_steps_total{job="cistern", instance="idle"}', values: 9x10}
      - {series: 'cistern_num_requests_running{job="cistern", instance="slow"}', values: 2x10}
      - {series: 'cistern_num_requests_waiting{job="cistern", instance="slow"}', values: 0x10}
      - {series: 'cistern_steps_total{job="cistern", instance="slow"}', values: 0+1x10}
    alert_rule_test:
      - {alertname: CisternNoProgress, eval_time: 5m}
      - alertname: CisternNoProgress
        eval_time: 8m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: "bad has requests, but takes no steps."}

  - name: without workers
    interval: 1m
    input_series:
      - {series: 'cistern_server_state{job="cistern", instance="bad", state="recovering"}', values: 1x10}
      - {series: 'cistern_server_state{job="cistern", instance="back", state="recovering"}', values: 1x2 0x7}
      - {series: 'cistern_server_state{job="cistern", instance="resting", state="asleep"}', values: 1x10}
    alert_rule_test:
      - {alertname: CisternWithoutWorkers, eval_time: 4m}
      - alertname: CisternWithoutWorkers
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: cistern, instance: bad, state: recovering, severity: critical}
            exp_annotations: {summary: bad has not had its workers back for five minutes.}

  - name: stuck starting, but not for a slow load
    interval: 1m
    input_series:
      - {series: 'cistern_server_state{job="cistern", instance="bad", state="starting"}', values: 1x30}
      - {series: 'cistern_server_state{job="cistern", instance="slow", state="starting"}', values: 1x15 0x14}
    alert_rule_test:
      - {alertname: CisternStuckStarting, eval_time: 15m}
      - alertname: CisternStuckStarting
        eval_time: 21m
        exp_alerts:
          - exp_labels: {job: cistern, instance: bad, state: starting, severity: critical}
            exp_annotations: {summary: bad has been waiting for its workers for twenty minutes.}

  - name: down, but not for a new replica that is still downloading
    interval: 1m
    input_series:
      - {series: 'up{job="cistern", instance="new", pod="b"}', values: 0x20}
      - {series: 'up{job="cistern", instance="bad", pod="a"}', values: 1x10 0x9}
    alert_rule_test:
      - {alertname: CisternDown, eval_time: 10m}
      - alertname: CisternDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: cistern, severity: critical}
            exp_annotations: {summary: No server of cistern answers Prometheus.}

  - name: down, when the last pod is gone
    interval: 1m
    input_series:
      - {series: 'up{job="cistern", instance="bad", pod="a"}', values: 1x4 stale}
      - {series: 'up{job="other", instance="bad"}', values: 1x20}
    alert_rule_test:
      - {alertname: CisternDown, eval_time: 9m}
      - alertname: CisternDown
        eval_time: 11m
        exp_alerts: &down
          - exp_labels: {job: cistern, severity: critical}
            exp_annotations: {summary: No server of cistern answers Prometheus.}

  - name: down, when pods come and go and none answers
    interval: 1m
    input_series:
      - {series: 'up{job="cistern", instance="a", pod="a", service="cistern"}', values: 0 0 stale}
      - {series: 'up{job="cistern", instance="b", pod="b", service="cistern"}', values: _x4 0 0 stale}
    alert_rule_test:
      - {alertname: CisternDown, eval_time: 5m, exp_alerts: *down}

  - name: one replica down, but not for a download
    interval: 1m
    input_series:
      - {series: 'up{job="cistern", instance="bad"}', values: 0x40}
      - {series: 'up{job="cistern", instance="new"}', values: 0x20 1x19}
    alert_rule_test:
      - {alertname: CisternReplicaDown, eval_time: 20m}
      - alertname: CisternReplicaDown
        eval_time: 31m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: bad has not answered Prometheus for half an hour.}

  - name: restarting again and again
    interval: 10m
    input_series:
      - {series: 'cistern_start_time_seconds{job="cistern", instance="bad"}', values: 0+600x5}
      - {series: 'cistern_start_time_seconds{job="cistern", instance="upgraded"}', values: 0 600x4}
    alert_rule_test:
      - {alertname: CisternKeepsRestarting, eval_time: 25m}
      - alertname: CisternKeepsRestarting
        eval_time: 35m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: bad has restarted three times in an hour.}

  - name: stuck draining
    interval: 1m
    input_series:
      - {series: 'cistern_server_state{job="cistern", instance="bad", state="draining"}', values: 1x15}
      - {series: 'cistern_server_state{job="cistern", instance="slow", state="draining"}', values: 1x5 0x9}
    alert_rule_test:
      - {alertname: CisternStuckDraining, eval_time: 5m}
      - alertname: CisternStuckDraining
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: cistern, instance: bad, state: draining, severity: critical}
            exp_annotations: {summary: bad has refused requests for ten minutes while it drains.}

  - name: overloaded, but not for a burst or for bad requests
    interval: 1m
    input_series:
      - {series: 'cistern_requests_rejected_total{job="cistern", instance="bad", reason="overloaded"}', values: 0+9x15}
      - {series: 'cistern_requests_rejected_total{job="cistern", instance="burst", reason="overloaded"}', values: 0 900x14}
      - {series: 'cistern_requests_rejected_total{job="cistern", instance="strict", reason="invalid"}', values: 0+9x15}
    alert_rule_test:
      - {alertname: CisternOverloaded, eval_time: 9m}
      - alertname: CisternOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: cistern, instance: bad, reason: overloaded, severity: warning}
            exp_annotations: {summary: bad has been turning requests away for ten minutes.}

  - name: requests that fail, but not those that are cancelled
    interval: 1m
    input_series:
      - {series: 'cistern_request_failure_total{job="cistern", instance="bad", reason="error"}', values: 0x4 1x5}
      - {series: 'cistern_request_failure_total{job="cistern", instance="left", reason="cancelled"}', values: 0+9x10}
    alert_rule_test:
      - {alertname: CisternRequestsFailing, eval_time: 4m}
      - alertname: CisternRequestsFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: cistern, instance: bad, reason: error, severity: warning}
            exp_annotations: {summary: Requests that bad had accepted ended in an error.}
