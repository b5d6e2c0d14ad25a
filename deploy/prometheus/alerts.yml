groups:
  - name: allot
    rules:
      # Also fires if the target is gone from service discovery.
      - alert: AllotCoordinatorDown
        expr: absent(up{job="allot-coordinator"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No coordinator answers, so on_outage decides every check.

      # The others have acquired its shards. If none responds, only the alert above fires.
      - alert: AllotCoordinatorMissing
        expr: up{job="allot-coordinator"} == 0 and on () up{job="allot-coordinator"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} does not answer, so the cluster has less to spare.'

      - alert: AllotEtcdUnreachable
        expr: allot_store_in_touch == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} is disconnected from etcd, and grants nothing.'

      # Not the sum of the shards owned: a coordinator that is not scraped may still serve its own.
      - alert: AllotShardsUnserved
        expr: |
          min(allot_shards_unowned and allot_store_in_touch == 1) > 0
          or max(allot_store_in_touch) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Some shards have no coordinator, so on_outage decides their checks.

      # One successful commit clears the gauge, so the counter catches a store that fails intermittently.
      - alert: AllotStoreFailing
        expr: allot_store_failing == 1 or increase(allot_store_failures_total[5m]) > 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} cannot write its store. See its log, and its disk or etcd.'

      # The second half catches a link that flaps between scrapes. An outage of the coordinators
      # has its own alerts, instead of one for each agent.
      - alert: AllotAgentDegraded
        expr: |
          (
            max by (instance) (allot_coordinator_up) == 0
            or sum by (instance) (rate(allot_decisions_degraded_total[1m])) > 0
          )
          and on () (allot_store_in_touch == 1 and allot_shards_unowned == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} is cut off from a coordinator, and goes by on_outage.'

      # The second half also covers agents that are not scraped, such as those of the library.
      - alert: AllotStoreMismatch
        expr: max(allot_store_mismatch) > 0 or max(allot_agents_rejected) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A coordinator has another store than its agents, so on_outage decides their checks.

      - alert: AllotAgentDown
        expr: up{job="allot-agent"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} does not answer.'

      - alert: AllotBudgetNearLimit
        expr: |
          sum by (budget) (rate(allot_tokens_spent_total[5m]))
          / max by (budget) (allot_budget_limit_per_second > 0 and allot_budget_shared == 1)
          > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.budget }} is spent at {{ $value | humanizePercentage }} of its rate.'

      - alert: AllotAsksSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(allot_ask_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Asks take over 250 ms, and a check gives up on the coordinator at 300 ms.
