# promtool test rules grafana/alerts.test.yml
#
# Most cases ask for every firing alert, so they also show that no other rule fires.
rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: a two-second Redis restart fires nothing, even when a scrape sees it
    interval: 15s
    input_series:
      - &up {series: 'up{job="larder", instance="a"}', values: 1x300}
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="redis:6379"}'
        values: 1x19 0 1x60
      - series: 'larder_cache_breaker_state{job="larder", instance="a", state="closed"}'
        values: 1x19 0 1x60
      - series: 'larder_cache_errors_total{job="larder", instance="a", op="connect", kind="refused"}'
        values: 0x19 12 20x60
      - series: 'larder_cache_breaker_transitions_total{job="larder", instance="a", to="open"}'
        values: 0x19 1x61
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="hit"}'
        values: 0+1500x19 29800+1500x61
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="bypass"}'
        values: 0x19 200x61
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: a Redis that stays down pages, and the alerts end when it returns
    interval: 15s
    input_series:
      - *up
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="redis:6379"}'
        values: 1x19 0x39 1x30
      - series: 'larder_cache_breaker_state{job="larder", instance="a", state="closed"}'
        values: 1x19 0x39 1x30
      - series: 'larder_cache_errors_total{job="larder", instance="a", op="connect", kind="refused"}'
        values: 0x19 150+150x39 6000x30
    promql_expr_test:
      - {eval_time: 7m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
      - eval_time: 10m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderBreakerOpen", severity="page", instance="a", shard="redis:6379"}'}
          - {value: 1, labels: '{alertname="LarderCacheErrors", severity="ticket", instance="a", kind="refused"}'}
      - {eval_time: 18m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}

  - name: one shard of a cluster pages, and the page says which
    interval: 15s
    input_series:
      - *up
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="one:6379"}'
        values: 1x40
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="two:6379"}'
        values: 0x40
      - series: 'larder_cache_breaker_state{job="larder", instance="a", state="closed"}'
        values: 0x40
    promql_expr_test:
      - eval_time: 5m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderBreakerOpen", severity="page", instance="a", shard="two:6379"}'}
    external_labels: {larder_docs: "https://docs.example"}
    alert_rule_test:
      - eval_time: 5m
        alertname: LarderBreakerOpen
        exp_alerts:
          - exp_labels: {job: larder, instance: a, shard: "two:6379", severity: page}
            exp_annotations:
              summary: a cannot use Redis at two:6379
              description: Customers are still served, with current data. That server's keys go to Postgres as BYPASS.
              runbook_url: https://docs.example/runbooks/breaker-open.md

  - name: a breaker that closes only for moments pages
    interval: 15s
    input_series:
      - *up
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="redis:6379"}'
        values: 0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1
    promql_expr_test:
      - eval_time: 3m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderBreakerOpen", severity="page", instance="a", shard="redis:6379"}'}

  - name: an instance that knows of no shard pages
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_breaker_state{job="larder", instance="a", state="closed"}'
        values: 0x10
    promql_expr_test:
      - eval_time: 5m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderBreakerOpen", severity="page", instance="a", shard="unknown"}'}

  - name: a failover fires nothing
    interval: 15s
    input_series:
      - *up
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="old:6379"}'
        values: 1x19 0 0 stale
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="new:6379"}'
        values: _x22 1x40
      - series: 'larder_cache_breaker_state{job="larder", instance="a", state="closed"}'
        values: 1x19 0 0 1x40
    promql_expr_test:
      - {eval_time: 15m, expr: 'count_over_time(ALERTS{alertstate="firing"}[15m])', exp_samples: []}

  - name: running with no Redis fires nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_breaker_state{job="larder", instance="a", state="closed"}'
        values: 1x20
      - series: 'larder_cache_errors_total{job="larder", instance="a", op="connect", kind="refused"}'
        values: 0x20
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: steady cache errors with a closed breaker are a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="redis:6379"}'
        values: 1x10
      - series: 'larder_cache_errors_total{job="larder", instance="a", op="connect", kind="timeout"}'
        values: 0+30x10
    promql_expr_test:
      - eval_time: 10m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderCacheErrors", severity="ticket", instance="a", kind="timeout"}'}

  - name: a cache error a minute fires nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_errors_total{job="larder", instance="a", op="connect", kind="timeout"}'
        values: 0+1x20
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: a breaker that opens every minute is flapping
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_breaker_transitions_total{job="larder", instance="a", to="open"}'
        values: 0+1x20
    promql_expr_test:
      - eval_time: 15m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderBreakerFlapping", severity="ticket", instance="a"}'}

  - name: three restarts in a row are not flapping
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_breaker_transitions_total{job="larder", instance="a", to="open"}'
        values: 0 0 1 2 3x20
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: a hit ratio that falls from 90% to 10% is a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="hit"}'
        values: 0+540x60 32460+60x30
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="miss"}'
        values: 0+60x60 4140+540x30
    promql_expr_test:
      - {eval_time: 60m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
      - eval_time: 80m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderHitRatioCollapsed", severity="ticket", route="/menu"}'}

  - name: a route that always misses a lot, has little traffic or turns to BYPASS has not collapsed
    interval: 1m
    input_series:
      - *up
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/search", status="200", cache="hit"}'
        values: 0+180x90
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/search", status="200", cache="miss"}'
        values: 0+420x90
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/rare", status="200", cache="hit"}'
        values: 0+10x60 600x30
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/rare", status="200", cache="miss"}'
        values: 0x60 10+10x30
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="hit"}'
        values: 0+600x60 36000x30
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="bypass"}'
        values: 0x60 600+600x30
    promql_expr_test:
      - {eval_time: 90m, expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', exp_samples: []}

  - name: failing orders page, however many menus are served
    interval: 1m
    input_series:
      - *up
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="hit"}'
        values: 0+60000x10
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/orders", status="201", cache="none"}'
        values: 0+8x10
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/orders", status="503", cache="none"}'
        values: 0+2x10
    promql_expr_test:
      - eval_time: 5m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderServerErrors", severity="page", route="/orders"}'}

  - name: 4xx, a few 5xx and one burst of them fire nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="200", cache="hit"}'
        values: 0+600x20
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="404", cache="none"}'
        values: 0+600x20
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="500", cache="none"}'
        values: 0+6x20
      - series: 'larder_http_requests_total{job="larder", instance="a", route="/menu", status="503", cache="none"}'
        values: 0x5 500x15
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: steady shedding pages
    interval: 1m
    input_series:
      - *up
      - series: 'larder_shed_requests_total{job="larder", instance="a", kind="read"}'
        values: 0+60x10
    promql_expr_test:
      - eval_time: 5m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderShedding", severity="page", kind="read"}'}

  - name: one burst of shedding fires nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_shed_requests_total{job="larder", instance="a", kind="read"}'
        values: 0x5 5000x15
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: a lasting queue for the pool is a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'larder_db_pool_waiting{job="larder", instance="a"}'
        values: 4x20
    promql_expr_test:
      - eval_time: 15m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderPoolFull", severity="ticket", instance="a"}'}

  - name: a short queue for the pool fires nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_db_pool_waiting{job="larder", instance="a"}'
        values: 0x5 200 200 0x15
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: a feed that has stopped pages
    interval: 1m
    input_series:
      - *up
      - series: 'larder_feed_lag_seconds{job="larder", instance="a"}'
        values: 0.03 10+60x5
    promql_expr_test:
      - eval_time: 3m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderFeedLag", severity="page", instance="a"}'}

  - name: a quick restart of Postgres fires nothing
    interval: 15s
    input_series:
      - *up
      - series: 'larder_feed_lag_seconds{job="larder", instance="a"}'
        values: 0.03x10 5 20 0.03x30
    promql_expr_test:
      - {eval_time: 10m, expr: 'count_over_time(ALERTS{alertstate="firing"}[10m])', exp_samples: []}

  - name: triggers that stay missing are a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'larder_routes_missing_triggers{job="larder", instance="a"}'
        values: 2x20
      - series: 'larder_table_missing_trigger{job="larder", instance="a", table="items"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 15m
        alertname: LarderMissingTriggers
        exp_alerts:
          - exp_labels: {job: larder, severity: ticket}
            exp_annotations:
              summary: Routes are not cached, because their changes are not logged
              description: >-
                Routes that go to Postgres: 2. Their answers are correct. Tables with no working trigger: items.
                Run `larder install`.
              runbook_url: /runbooks/missing-triggers.md

  - name: triggers that are missing during a migration fire nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_routes_missing_triggers{job="larder", instance="a"}'
        values: 0 2x4 0x15
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: one audit mismatch is a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_mismatches_total{job="larder", instance="a"}'
        values: 0x4 1x10
    promql_expr_test:
      - eval_time: 6m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderAuditMismatch", severity="ticket", instance="a"}'}

  - name: an old mismatch and a restart fire nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_cache_mismatches_total{job="larder", instance="a"}'
        values: 3x10 0x10
    promql_expr_test:
      - {eval_time: 20m, expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', exp_samples: []}

  - name: a change log that stays over 1 GiB is a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'larder_change_log_bytes{job="larder", instance="a"}'
        values: 2000000000x40
    promql_expr_test:
      - eval_time: 35m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderChangeLogLarge", severity="ticket"}'}

  - name: a change log that is large for ten minutes fires nothing
    interval: 1m
    input_series:
      - *up
      - series: 'larder_change_log_bytes{job="larder", instance="a"}'
        values: 2000000000x10 50000000x40
    promql_expr_test:
      - {eval_time: 50m, expr: 'count_over_time(ALERTS{alertstate="firing"}[50m])', exp_samples: []}

  - name: one instance of two down is a ticket
    interval: 1m
    input_series:
      - *up
      - series: 'up{job="larder", instance="b"}'
        values: 0x10
    promql_expr_test:
      - eval_time: 6m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderInstanceDown", severity="ticket", instance="b"}'}

  - name: every instance down pages
    interval: 1m
    input_series:
      - series: 'up{job="larder", instance="a"}'
        values: 1 0x5
      - series: 'up{job="larder", instance="b"}'
        values: 1 0x5
    promql_expr_test:
      - eval_time: 3m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderAllInstancesDown", severity="page"}'}

  - name: every instance gone from service discovery pages
    interval: 1m
    input_series:
      - series: 'up{job="larder", instance="a"}'
        values: 1 stale
    promql_expr_test:
      - eval_time: 3m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderAllInstancesDown", severity="page"}'}

  - name: a rolling restart fires nothing
    interval: 1m
    input_series:
      - series: 'up{job="larder", instance="a"}'
        values: 1 0 0 1x10
      - series: 'up{job="larder", instance="b"}'
        values: 1 1 1 0 0 1x8
    promql_expr_test:
      - {eval_time: 10m, expr: 'count_over_time(ALERTS{alertstate="firing"}[10m])', exp_samples: []}

  - name: a load that Postgres could not carry without Redis opens a ticket, and a burst or a load that Redis has no part in does not
    interval: 15s
    input_series:
      - *up
      - series: 'larder_cache_shard_up{job="larder", instance="a", shard="redis:6379"}'
        values: 1x300
      - series: 'larder_redis_loss_load_ratio{job="larder", instance="a"}'
        values: 0.5x39 3x7 0.5x71 2x120
      - {series: 'larder_redis_saved_seconds_total{job="larder", instance="a"}', values: 0+100x300}
      - {series: 'larder_db_pool_size{job="larder", instance="a"}', values: 16x300}
      - {series: 'larder_cache_shard_up{job="larder", instance="b", shard="redis:6379"}', values: 1x300}
      - {series: 'larder_redis_loss_load_ratio{job="larder", instance="b"}', values: 0.9x300}
      - {series: 'larder_redis_saved_seconds_total{job="larder", instance="b"}', values: 0x300}
      - {series: 'larder_db_pool_size{job="larder", instance="b"}', values: 16x300}
    promql_expr_test:
      - {eval_time: 30m, expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', exp_samples: []}
      - eval_time: 45m
        expr: sum without (alertstate, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="LarderRedisLossWouldOverload", severity="ticket", instance="a"}'}
