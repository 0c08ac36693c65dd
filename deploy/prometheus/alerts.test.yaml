# promtool test rules alerts.test.yaml. A sample is a minute. Each case has a near miss beside the
# series that fires, and a second API process where a sum would give another answer.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one API process is enough
    interval: 1m
    input_series:
      - {series: 'up{job="queue-service", pod="a"}', values: 0x20}
      - {series: 'up{job="queue-service", pod="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: QueueServiceApiDown, eval_time: 9m}
      - alertname: QueueServiceApiDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: queue-service}
            exp_annotations: &no-api
              summary: No API process answers, so no other alert can fire.

  - name: no API pod exists
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    alert_rule_test:
      - alertname: QueueServiceApiDown
        eval_time: 3m
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: *no-api}

  - name: errors are summed over processes, and a probe's are none
    interval: 1m
    input_series:
      - {series: 'qs_http_requests_total{pod="a", route="/v1/files", code="200"}', values: 0+90x60}
      - series: 'qs_http_requests_total{pod="b", route="/v1/files", code="503"}'
        values: 0x29 10+10x30
      - {series: 'qs_http_requests_total{pod="b", route="/readyz", code="503"}', values: 0+90x60}
    alert_rule_test:
      - {alertname: QueueServiceApiErrors, eval_time: 29m}
      - alertname: QueueServiceApiErrors
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "10% of the API's replies are 5xx."}

  - name: a part is down when no process reaches it, for longer than a restart
    interval: 1m
    input_series:
      - {series: 'qs_postgres_up{pod="a"}', values: 0x30}
      - {series: 'qs_postgres_up{pod="b"}', values: 1x9 0x20}
      - {series: 'qs_kafka_up{pod="a"}', values: 0x30}
      - {series: 'qs_kafka_up{pod="b"}', values: 1x9 0x20}
      - {series: 'qs_workers_up{pod="a"}', values: 1x4 0x4 1 0x20}
    alert_rule_test:
      - {alertname: QueueServicePostgresDown, eval_time: 9m}
      - {alertname: QueueServiceKafkaDown, eval_time: 9m}
      - {alertname: QueueServiceNoLeader, eval_time: 9m}
      - alertname: QueueServicePostgresDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The ledger does not answer. Submits go on, and nothing ends.
      - alertname: QueueServiceKafkaDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Kafka does not answer. Submits are refused, and queued work goes on.
      - alertname: QueueServiceNoLeader
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No `workers` leads, so nothing is scaled or replaced."}

  - name: a transaction stays open
    interval: 1m
    input_series:
      - {series: 'qs_oldest_transaction_seconds{pod="a"}', values: 0+60x90}
      - {series: 'qs_oldest_transaction_seconds{pod="b"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: QueueServiceLongTransaction, eval_time: 59m}
      - alertname: QueueServiceLongTransaction
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A transaction has held back vacuum for 1h 10m 0s.}

  - name: a model stays blocked as the cause changes, and a paused backlog is no emergency
    interval: 1m
    input_series:
      - {series: 'qs_model_condition{model="a", condition="start_failed"}', values: 1x5 0x20}
      - {series: 'qs_model_condition{model="a", condition="no_model"}', values: 0x5 1x20}
      - {series: 'qs_requests_queued{model="a"}', values: 9x25}
      - {series: 'qs_requests_paused{model="a"}', values: 0x25}
      - {series: 'qs_model_condition{model="paused", condition="no_model"}', values: 1x25}
      - {series: 'qs_requests_queued{model="paused"}', values: 9x25}
      - {series: 'qs_requests_paused{model="paused"}', values: 9x25}
      - {series: 'qs_model_condition{model="cold", condition="starting"}', values: 1x25}
      - {series: 'qs_requests_queued{model="cold"}', values: 9x25}
      - {series: 'qs_requests_paused{model="cold"}', values: 0x25}
    alert_rule_test:
      - {alertname: QueueServiceModelBlocked, eval_time: 9m}
      - alertname: QueueServiceModelBlocked
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations: {summary: "a has a backlog, and nothing that can run it."}

  - name: expiry is no progress, and a slow or paused model is quiet
    interval: 1m
    input_series:
      - {series: 'qs_requests_queued{model="a"}', values: 9x60}
      - {series: 'qs_requests_paused{model="a"}', values: 0x60}
      - {series: 'qs_requests_running{model="a"}', values: 0x60}
      - {series: 'qs_requests_ended_total{model="a", status="expired"}', values: 0+1x60}
      - {series: 'qs_requests_queued{model="slow"}', values: 9x60}
      - {series: 'qs_requests_paused{model="slow"}', values: 0x60}
      - {series: 'qs_requests_running{model="slow"}', values: 1x60}
      - {series: 'qs_requests_ended_total{model="slow", status="succeeded"}', values: 0x29 1x30}
      - {series: 'qs_requests_queued{model="paused"}', values: 9x60}
      - {series: 'qs_requests_paused{model="paused"}', values: 9x60}
      - {series: 'qs_requests_running{model="paused"}', values: 0x60}
    alert_rule_test:
      - {alertname: QueueServiceNoProgress, eval_time: 44m}
      - alertname: QueueServiceNoProgress
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations: {summary: a has had work and answered none of it for 45 minutes.}

  - name: a node comes for one model and not for the other
    interval: 1m
    input_series:
      - {series: 'qs_replicas{model="a", state="waiting"}', values: 2x40}
      - {series: 'qs_replicas{model="b", state="waiting"}', values: 2x14 0x25}
      - {series: 'qs_replicas{model="b", state="ready"}', values: 1x40}
    alert_rule_test:
      - {alertname: QueueServiceNoAccelerator, eval_time: 29m}
      - alertname: QueueServiceNoAccelerator
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: Replicas of a wait for a node.}

  - name: a full pool is quiet while its backlog shrinks
    interval: 1m
    input_series:
      - {series: 'qs_model_condition{model="a", condition="overloaded"}', values: 1x40}
      - {series: 'qs_requests_queued{model="a"}', values: 0+100x40}
      - {series: 'qs_model_condition{model="b", condition="overloaded"}', values: 1x40}
      - {series: 'qs_requests_queued{model="b"}', values: 9000-100x40}
    alert_rule_test:
      - {alertname: QueueServiceOverloaded, eval_time: 29m}
      - alertname: QueueServiceOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: "a has all the replicas it may, and its backlog grows."}

  - name: a rollout breaks
    interval: 1m
    input_series:
      - {series: 'qs_rollout_broken{model="a", pod="a"}', values: 0x9 1x10}
      - {series: 'qs_rollout_broken{model="a", pod="b"}', values: 0x9 1x10}
    alert_rule_test:
      - {alertname: QueueServiceRolloutBroken, eval_time: 9m}
      - alertname: QueueServiceRolloutBroken
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: "The new version of a can't start, and the old one serves."}

  - name: failures and expiries count by their share, and only where there are many
    interval: 1m
    input_series:
      - {series: 'qs_requests_ended_total{model="a", status="failed", pod="a"}', values: 0+20x30}
      - {series: 'qs_requests_ended_total{model="a", status="failed", pod="b"}', values: 0+20x30}
      - {series: 'qs_requests_ended_total{model="a", status="succeeded", pod="a"}', values: 0+60x30}
      - {series: 'qs_requests_ended_total{model="a", status="succeeded", pod="b"}', values: 0+60x30}
      - {series: 'qs_requests_ended_total{model="a", status="expired", pod="a"}', values: 0+20x30}
      - {series: 'qs_requests_ended_total{model="busy", status="failed"}', values: 0+20x30}
      - {series: 'qs_requests_ended_total{model="busy", status="expired"}', values: 0+20x30}
      - {series: 'qs_requests_ended_total{model="busy", status="succeeded"}', values: 0+900x30}
      - {series: 'qs_requests_ended_total{model="few", status="failed"}', values: 0+0.5x30}
      - {series: 'qs_requests_ended_total{model="few", status="expired"}', values: 0+0.5x30}
    alert_rule_test:
      - {alertname: QueueServiceRequestsFailing, eval_time: 10m}
      - {alertname: QueueServiceRequestsExpiring, eval_time: 3m}
      - alertname: QueueServiceRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: 25% of the requests to a fail.}
      - alertname: QueueServiceRequestsExpiring
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: 20% of the requests to a expire.}

  - name: one topic is stuck, one is paused, and one catches up
    interval: 1m
    input_series:
      - {series: 'qs_intake_state{topic="a", state="stuck"}', values: 1x40}
      - {series: 'qs_intake_state{topic="paused", state="paused"}', values: 1x40}
      - {series: 'qs_intake_state{topic="paused", state="stuck"}', values: 0x40}
      - {series: 'qs_intake_lag_records{topic="paused"}', values: 20000x40}
      - {series: 'qs_intake_lag_records{topic="burst"}', values: 900000x9 0x30}
    alert_rule_test:
      - {alertname: QueueServiceIntakeStuck, eval_time: 9m}
      - {alertname: QueueServiceIntakeBehind, eval_time: 29m}
      - alertname: QueueServiceIntakeStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, topic: a}
            exp_annotations:
              summary: Intake does not read a. Kafka's retention will delete what waits.
      - alertname: QueueServiceIntakeBehind
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, topic: paused}
            exp_annotations: {summary: 20k records of paused are not in the ledger.}

  - name: only new dead letters count
    interval: 1m
    input_series:
      - {series: qs_dead_letters_written_total, values: 7x9 8x50}
    alert_rule_test:
      - {alertname: QueueServiceDeadLetters, eval_time: 9m}
      - alertname: QueueServiceDeadLetters
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Records that are not requests have gone to the dead letters.
      - {alertname: QueueServiceDeadLetters, eval_time: 50m}

  - name: a webhook may be later than a result
    interval: 1m
    input_series:
      - {series: 'qs_oldest_delivery_seconds{kind="topic"}', values: 0+60x40}
      - {series: 'qs_oldest_delivery_seconds{kind="webhook"}', values: 20400+60x40}
    alert_rule_test:
      - {alertname: QueueServiceResultsLate, eval_time: 15m}
      - {alertname: QueueServiceWebhooksLate, eval_time: 15m}
      - alertname: QueueServiceResultsLate
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A result has waited 30m 0s to be written to Kafka.}
      - alertname: QueueServiceWebhooksLate
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A webhook has been owed for 6h 10m 0s.}

  - name: a tenant whose batches wait at 90% is not full
    interval: 1m
    input_series:
      - {series: 'qs_tenant_requests_unfinished{tenant="a"}', values: 99x20}
      - {series: 'qs_tenant_requests_limit{tenant="a"}', values: 100x20}
      - {series: 'qs_tenant_requests_unfinished{tenant="batches"}', values: 90x20}
      - {series: 'qs_tenant_requests_limit{tenant="batches"}', values: 100x20}
    alert_rule_test:
      - {alertname: QueueServiceTenantFull, eval_time: 9m}
      - alertname: QueueServiceTenantFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a}
            exp_annotations: {summary: a is at 99% of its max_queued.}
