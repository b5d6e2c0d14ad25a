# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: a coordinator that stops, and then leaves service discovery
    interval: 30s
    input_series:
      - {series: 'up{job="allot-coordinator", instance="c"}', values: 1 1 0 1 0x5 stale}
      - {series: 'allot_coordinator_up{instance="a"}', values: 1 1 0 1 0x20}
    alert_rule_test:
      - {alertname: AllotCoordinatorDown, eval_time: 2m30s, exp_alerts: []}
      - alertname: AllotCoordinatorDown
        eval_time: 3m
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 'No coordinator answers, so on_outage decides every check.'}
      - {alertname: AllotCoordinatorDown, eval_time: 8m, exp_alerts: *down}
      - {alertname: AllotAgentDegraded, eval_time: 4m30s, exp_alerts: []}
      - {alertname: AllotCoordinatorMissing, eval_time: 8m, exp_alerts: []}

  - name: a cluster that loses one coordinator, while another is cut off from etcd
    interval: 30s
    input_series:
      - {series: 'up{job="allot-coordinator", instance="good"}', values: 1x20}
      - {series: 'up{job="allot-coordinator", instance="dead"}', values: 0x20}
      - {series: 'allot_store_in_touch{instance="good"}', values: 1x20}
      - {series: 'allot_shards_unowned{instance="good"}', values: 21 0x20}
      - {series: 'allot_store_in_touch{instance="cut"}', values: 0x20}
      - {series: 'allot_shards_unowned{instance="cut"}', values: 21x20}
    alert_rule_test:
      - {alertname: AllotCoordinatorDown, eval_time: 6m, exp_alerts: []}
      - {alertname: AllotShardsUnserved, eval_time: 6m, exp_alerts: []}
      - {alertname: AllotCoordinatorMissing, eval_time: 4m, exp_alerts: []}
      - alertname: AllotCoordinatorMissing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: allot-coordinator, instance: dead}
            exp_annotations: {summary: 'dead does not answer, so the cluster has less to spare.'}
      - alertname: AllotEtcdUnreachable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cut}
            exp_annotations: {summary: 'cut is disconnected from etcd, and grants nothing.'}

  - name: shards that nobody takes, then a healthy spell, then etcd down for all
    interval: 30s
    input_series:
      - {series: 'allot_store_in_touch{instance="c"}', values: 1x12 0x12}
      - {series: 'allot_shards_unowned{instance="c"}', values: 8x8 0x16}
      - {series: 'allot_coordinator_up{instance="a"}', values: 0x8 1x3 0x12}
    alert_rule_test:
      - alertname: AllotShardsUnserved
        eval_time: 3m
        exp_alerts: &unserved
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Some shards have no coordinator, so on_outage decides their checks.
      - {alertname: AllotAgentDegraded, eval_time: 3m, exp_alerts: []}
      - {alertname: AllotShardsUnserved, eval_time: 6m, exp_alerts: []}
      - {alertname: AllotShardsUnserved, eval_time: 10m, exp_alerts: *unserved}
      - {alertname: AllotAgentDegraded, eval_time: 10m, exp_alerts: []}

  - name: a store that fails for good, one that fails now and then, and one that failed once
    interval: 30s
    input_series:
      - {series: 'allot_store_failing{instance="full"}', values: 0 1x20}
      - {series: 'allot_store_failing{instance="flaky"}', values: 0x20}
      - {series: 'allot_store_failures_total{instance="flaky"}', values: 0+1x20}
      - {series: 'allot_store_failing{instance="once"}', values: 0 1 0x20}
      - {series: 'allot_store_failures_total{instance="once"}', values: 0 1x20}
    alert_rule_test:
      - {alertname: AllotStoreFailing, eval_time: 1m, exp_alerts: []}
      - alertname: AllotStoreFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: full}
            exp_annotations:
              summary: full cannot write its store. See its log, and its disk or etcd.
          - exp_labels: {severity: critical, instance: flaky}
            exp_annotations:
              summary: flaky cannot write its store. See its log, and its disk or etcd.

  - name: agents that are cut off, flapping, briefly away, and dead
    interval: 30s
    input_series:
      - {series: 'allot_store_in_touch{instance="c"}', values: 1x20}
      - {series: 'allot_shards_unowned{instance="c"}', values: 0x20}
      - {series: 'allot_coordinator_up{instance="cut"}', values: 0x20}
      - {series: 'allot_coordinator_up{instance="flapping"}', values: 1x20}
      - {series: 'allot_decisions_degraded_total{instance="flapping", budget="x"}', values: 0+9x20}
      - {series: 'allot_coordinator_up{instance="brief"}', values: 1 0 1x20}
      - {series: 'allot_decisions_degraded_total{instance="brief", budget="x"}', values: 0 9x20}
      - {series: 'up{job="allot-agent", instance="brief"}', values: 1x20}
      - {series: 'up{job="allot-agent", instance="dead"}', values: 0x20}
    alert_rule_test:
      - {alertname: AllotAgentDegraded, eval_time: 1m30s, exp_alerts: []}
      - alertname: AllotAgentDegraded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cut}
            exp_annotations:
              summary: cut is cut off from a coordinator, and goes by on_outage.
          - exp_labels: {severity: warning, instance: flapping}
            exp_annotations:
              summary: flapping is cut off from a coordinator, and goes by on_outage.
      - alertname: AllotAgentDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: allot-agent, instance: dead}
            exp_annotations: {summary: dead does not answer.}

  - name: only a shared budget with a rate can be near its limit, over all agents
    interval: 1m
    input_series:
      - {series: 'allot_tokens_spent_total{instance="a", budget="hot"}', values: 0+3000x20}
      - {series: 'allot_tokens_spent_total{instance="b", budget="hot"}', values: 0+2700x20}
      - {series: 'allot_budget_limit_per_second{budget="hot"}', values: 100x20}
      - {series: 'allot_budget_shared{budget="hot"}', values: 1x20}
      - {series: 'allot_budget_limit_per_second{instance="second", budget="hot"}', values: 100x20}
      - {series: 'allot_budget_shared{instance="second", budget="hot"}', values: 1x20}
      - {series: 'allot_tokens_spent_total{instance="a", budget="warm"}', values: 0+5100x20}
      - {series: 'allot_budget_limit_per_second{budget="warm"}', values: 100x20}
      - {series: 'allot_budget_shared{budget="warm"}', values: 1x20}
      - {series: 'allot_tokens_spent_total{instance="a", budget="per-key"}', values: 0+9000x20}
      - {series: 'allot_budget_limit_per_second{budget="per-key"}', values: 1x20}
      - {series: 'allot_budget_shared{budget="per-key"}', values: 0x20}
      - {series: 'allot_tokens_spent_total{instance="a", budget="no-rate"}', values: 0+60x20}
      - {series: 'allot_budget_limit_per_second{budget="no-rate"}', values: 0x20}
      - {series: 'allot_budget_shared{budget="no-rate"}', values: 1x20}
    alert_rule_test:
      - {alertname: AllotBudgetNearLimit, eval_time: 10m, exp_alerts: []}
      - alertname: AllotBudgetNearLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, budget: hot}
            exp_annotations: {summary: hot is spent at 95% of its rate.}

  - name: a store mismatch that only an agent reports, and then only a coordinator
    interval: 30s
    input_series:
      - {series: 'allot_store_mismatch{instance="a"}', values: 0 1 0 1x4 0x12}
      - {series: 'allot_agents_rejected{instance="c"}', values: 0x10 3x8}
    alert_rule_test:
      - {alertname: AllotStoreMismatch, eval_time: 2m, exp_alerts: []}
      - alertname: AllotStoreMismatch
        eval_time: 3m
        exp_alerts: &mismatch
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A coordinator has another store than its agents, so on_outage decides their checks.
      - {alertname: AllotStoreMismatch, eval_time: 5m, exp_alerts: []}
      - {alertname: AllotStoreMismatch, eval_time: 7m, exp_alerts: *mismatch}

  - name: asks that turn slow
    interval: 1m
    input_series:
      - {series: 'allot_ask_duration_seconds_bucket{le="0.1"}', values: 0+100x14 1490+90x20}
      - {series: 'allot_ask_duration_seconds_bucket{le="0.5"}', values: 0+100x35}
      - {series: 'allot_ask_duration_seconds_bucket{le="+Inf"}', values: 0+100x35}
    alert_rule_test:
      - {alertname: AllotAsksSlow, eval_time: 14m, exp_alerts: []}
      - alertname: AllotAsksSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Asks take over 250 ms, and a check gives up on the coordinator at 300 ms.
