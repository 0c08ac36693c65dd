# docs/reference/alerts.md says what to do about each alert. After a change here, run make-rule.sh.
# Every API process reports the whole fleet, so figures are joined by `max`, and never summed.
groups:
  - name: queue-service.parts
    rules:
      - alert: QueueServiceApiDown
        expr: |
          max without (instance, pod) (up{job=~".*queue-service.*"}) == 0
          or absent(up{job=~".*queue-service.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API process answers, so no other alert can fire.
      - alert: QueueServiceApiErrors
        expr: |
          sum without (instance, pod, method, route, code)
            (rate(qs_http_requests_total{route=~"/v1/.*", code=~"5.."}[5m]))
          / sum without (instance, pod, method, route, code)
            (rate(qs_http_requests_total{route=~"/v1/.*"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the API's replies are 5xx."
      - alert: QueueServicePostgresDown
        expr: max without (instance, pod) (qs_postgres_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The ledger does not answer. Submits go on, and nothing ends.
      - alert: QueueServiceKafkaDown
        expr: max without (instance, pod) (qs_kafka_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Kafka does not answer. Submits are refused, and queued work goes on.
      - alert: QueueServiceNoLeader
        expr: max without (instance, pod) (qs_workers_up) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No `workers` leads, so nothing is scaled or replaced.
      - alert: QueueServiceLongTransaction
        expr: max without (instance, pod) (qs_oldest_transaction_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A transaction has held back vacuum for {{ $value | humanizeDuration }}.

  - name: queue-service.models
    rules:
      - alert: QueueServiceModelBlocked
        expr: |
          max without (instance, pod, condition)
            (qs_model_condition{condition=~"no_model|no_replicas|start_failed|stalled"}) == 1
          and max without (instance, pod) (qs_requests_queued - qs_requests_paused) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has a backlog, and nothing that can run it."
      # Covers every cause. The delay allows for a cold start of the largest model.
      - alert: QueueServiceNoProgress
        expr: |
          max without (instance, pod)
            (qs_requests_queued - qs_requests_paused + qs_requests_running) > 0
          unless max without (instance, pod, status)
            (rate(qs_requests_ended_total{status=~"succeeded|failed"}[5m])) > 0
        for: 45m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has had work and answered none of it for 45 minutes."
      - alert: QueueServiceNoAccelerator
        expr: max without (instance, pod, state) (qs_replicas{state="waiting"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Replicas of {{ $labels.model }} wait for a node.
      - alert: QueueServiceOverloaded
        expr: |
          max without (instance, pod, condition) (qs_model_condition{condition="overloaded"}) == 1
          and max without (instance, pod) (delta(qs_requests_queued[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has all the replicas it may, and its backlog grows."
      - alert: QueueServiceRolloutBroken
        expr: max without (instance, pod) (qs_rollout_broken) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The new version of {{ $labels.model }} can't start, and the old one serves.
      - alert: QueueServiceRequestsFailing
        expr: |
          max without (instance, pod, status)
            (increase(qs_requests_ended_total{status="failed"}[10m]) > 10)
          / sum without (status) (max without (instance, pod)
            (increase(qs_requests_ended_total{status=~"succeeded|failed"}[10m])))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail."
      - alert: QueueServiceRequestsExpiring
        expr: |
          max without (instance, pod, status)
            (increase(qs_requests_ended_total{status="expired"}[10m]) > 10)
          / sum without (status) (max without (instance, pod)
            (increase(qs_requests_ended_total[10m])))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} expire."

  - name: queue-service.traffic
    rules:
      - alert: QueueServiceIntakeStuck
        expr: max without (instance, pod, state) (qs_intake_state{state=~"stuck|missing"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Intake does not read {{ $labels.topic }}. Kafka's retention will delete what waits.
      # A full tenant holds a topic back on purpose, but Kafka's retention does not wait for it.
      - alert: QueueServiceIntakeBehind
        expr: max without (instance, pod) (qs_intake_lag_records) > 10000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} records of {{ $labels.topic }} are not in the ledger."
      - alert: QueueServiceDeadLetters
        expr: max without (instance, pod) (increase(qs_dead_letters_written_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Records that are not requests have gone to the dead letters.
      - alert: QueueServiceResultsLate
        expr: max without (instance, pod, kind) (qs_oldest_delivery_seconds{kind="topic"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A result has waited {{ $value | humanizeDuration }} to be written to Kafka.
      - alert: QueueServiceWebhooksLate
        expr: max without (instance, pod, kind) (qs_oldest_delivery_seconds{kind="webhook"}) > 21600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A webhook has been owed for {{ $value | humanizeDuration }}.
      # Batches fill a tenant's queue to 90% and wait there.
      - alert: QueueServiceTenantFull
        expr: |
          max without (instance, pod) (qs_tenant_requests_unfinished / qs_tenant_requests_limit)
          > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} is at {{ $value | humanizePercentage }} of its max_queued."
