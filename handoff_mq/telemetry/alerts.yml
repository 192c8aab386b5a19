# Prometheus rules for what `--metrics-port` serves. `handoff-mq status` applies the same ones.
#
# A counter is one process's. `unless ... offset` catches a series whose first sample is above 0.
# A gauge speaks for the whole store, so every process gives the same and `max` picks one.
groups:
  - name: handoff_mq
    rules:
      - alert: state_checksum_mismatch_count
        expr: |
          sum by (channel) (
            (state_checksum_mismatch_count_total unless state_checksum_mismatch_count_total offset 5m)
            or increase(state_checksum_mismatch_count_total[5m])
          ) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            Stored bytes changed. Check the store, send the same key and state again, then replay.

      - alert: truncated_payload_count
        expr: |
          sum by (channel) (
            (truncated_payload_count_total unless truncated_payload_count_total offset 5m)
            or increase(truncated_payload_count_total[5m])
          ) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            Something cuts stored values short. Check restores and proxies, send again, then
            replay.

      - alert: deserialization_fallback_count
        expr: |
          sum by (channel) (
            (deserialization_fallback_count_total unless deserialization_fallback_count_total offset 5m)
            or increase(deserialization_fallback_count_total[5m])
          ) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            A handler resumed from an older checkpoint and redid work. Find what damaged the
            newest.

      - alert: no_readable_checkpoint_count
        expr: |
          sum by (channel) (
            (no_readable_checkpoint_count_total unless no_readable_checkpoint_count_total offset 5m)
            or increase(no_readable_checkpoint_count_total[5m])
          ) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            A handler could not resume. Replay it with --from-checkpoint.

      - alert: round_trip_validation_failure_rate
        expr: max by (channel) (round_trip_validation_failure_rate) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            A state did not read back the same. Fix the type that the sender's error names.

      - alert: handoff_within_margin_count
        expr: |
          sum by (channel) (
            (handoff_within_margin_count_total unless handoff_within_margin_count_total offset 5m)
            or increase(handoff_within_margin_count_total[5m])
          ) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            Work arrived with less than its margin left. Add workers, or lengthen the TTL.

      - alert: handoff_workers_below_min_consumers
        expr: max by (channel) (handoff_workers_below_min_consumers) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            Start workers for this channel.

      - alert: handoff_stuck_workers
        expr: max by (channel) (handoff_stuck_workers) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            A worker cannot work; handoff-mq status says why. If a call hung, fix it and
            restart.

      - alert: handoff_outbox_lag_seconds
        expr: max by (channel) (handoff_outbox_lag_seconds) > 60
        labels: { severity: high }
        annotations:
          summary: >-
            Check that a relay runs and reaches the broker; for a sink, that a worker runs it.

      - alert: handoff_unserved_seconds
        expr: max by (channel) (handoff_unserved_seconds) > 60
        labels: { severity: high }
        annotations:
          summary: >-
            Work is due, and no worker serves its channel. Start one, or check the channel's name.

      - alert: handoff_unknown_deliveries
        expr: max by (channel) (handoff_unknown_deliveries) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            Ask the provider, then run handoff-mq resolve. handoff-mq unknown lists them.

      - alert: handoff_held_by_dead_letters
        expr: max by (channel) (handoff_held_by_dead_letters) > 0
        labels: { severity: high }
        annotations:
          summary: >-
            A dead letter holds up its order key. Replay or discard it, and these go on.

      - alert: handoff_attempt_failure_rate
        expr: max by (channel) (handoff_attempt_failure_rate) > 0.5
        labels: { severity: medium }
        annotations:
          summary: >-
            Most attempts fail. Read the error in an unfinished handoff's history, and fix its
            cause.

      - alert: serialization_error_rate
        expr: max by (channel) (serialization_error_rate) > 0.005
        labels: { severity: medium }
        annotations:
          summary: >-
            States are being refused. The senders' errors name the path.

      - alert: state_cycle_or_depth_count
        expr: |
          sum by (channel) (
            (state_cycle_or_depth_count_total unless state_cycle_or_depth_count_total offset 5m)
            or increase(state_cycle_or_depth_count_total[5m])
          ) > 0
        labels: { severity: medium }
        annotations:
          summary: >-
            A state contains itself or is too deep. Refer to the repeated part by an id.

      - alert: handoff_payload_size_near_limit
        expr: |
          sum by (channel) (
            (handoff_payload_size_near_limit_total unless handoff_payload_size_near_limit_total offset 5m)
            or increase(handoff_payload_size_near_limit_total[5m])
          ) > 0
        labels: { severity: medium }
        annotations:
          summary: >-
            Trim the state or headers, or raise the limit on the receivers first.

      - alert: handoff_to_processing_latency
        expr: |
          histogram_quantile(
            0.95, sum by (channel, le) (rate(handoff_to_processing_latency_seconds_bucket[2m]))
          ) > min by (channel) (handoff_tightest_ttl_seconds)
        for: 3m
        labels: { severity: medium }
        annotations:
          summary: >-
            Work waits longer than the tightest TTL allows. Add workers or concurrency.

      - alert: stale_task_rejection_rate
        expr: max by (channel) (stale_task_rejection_rate) > 0.02
        labels: { severity: medium }
        annotations:
          summary: >-
            Work expires unhandled. Add workers, lengthen the TTL, or make the channel
            refreshable.

      - alert: receiver_cold_start_miss_count
        expr: |
          sum by (channel) (
            (receiver_cold_start_miss_count_total unless receiver_cold_start_miss_count_total offset 5m)
            or increase(receiver_cold_start_miss_count_total[5m])
          ) > 0
        labels: { severity: medium }
        annotations:
          summary: >-
            In the last 5 minutes, work was sent with no worker. None is lost. Keep one running.

      - alert: rehydration_latency
        expr: |
          histogram_quantile(0.95, sum by (channel, le) (rate(rehydration_latency_seconds_bucket[5m]))) > 1
        labels: { severity: medium }
        annotations:
          summary: >-
            States are slow to load. Check the store, or wrap large parts in Lazy.

      - alert: handoff_slow_handlers
        expr: max by (channel) (handoff_slow_handlers) > 0
        labels: { severity: medium }
        annotations:
          summary: >-
            Work has run far longer than usual. Cancel it if it has hung, and give it a timeout.

      - alert: handoff_inbox_depth
        expr: max by (channel) (handoff_inbox_depth) > 1000
        labels: { severity: medium }
        annotations:
          summary: >-
            Handlers are behind. Add workers or concurrency.

      - alert: handoff_waiting_for_newer_worker
        expr: max by (channel) (handoff_waiting_for_newer_worker) > 0
        labels: { severity: medium }
        annotations:
          summary: >-
            No worker can read these states' version. Finish the deploy.

      - alert: handoff_dead_letters
        expr: max by (channel) (handoff_dead_letters) > 0
        labels: { severity: medium }
        annotations:
          summary: >-
            Run handoff-mq dlq list, fix the cause, then replay or discard.
