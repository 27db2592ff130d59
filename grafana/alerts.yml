# Ranges and `for` durations are whole minutes, because the end-to-end test shortens them by pattern.
# Where one burst must not fire a rule, its `for` is longer than its range.
groups:
  - name: larder-customers
    rules:
      - alert: LarderAllInstancesDown
        expr: absent(up{job="larder"} == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No Larder instance answers
          description: Prometheus can scrape no instance. Unless the fault is in scraping, every request fails.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/all-instances-down.md"

      - alert: LarderInstanceDown
        expr: up{job="larder"} == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} is down"
          description: Prometheus cannot scrape it. Any other instances carry its traffic.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/instance-down.md"

      # By route, so that many good menu reads do not hide failing orders.
      - alert: LarderServerErrors
        expr: |
          sum by (job, route) (rate(larder_http_requests_total{status=~"5.."}[2m]))
            / sum by (job, route) (rate(larder_http_requests_total[2m])) > 0.05
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} is failing"
          description: "{{ $value | humanizePercentage }} of its requests get a 5xx."
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/server-errors.md"

      - alert: LarderShedding
        expr: sum by (job, kind) (rate(larder_shed_requests_total[2m])) > 0.1
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Larder is refusing {{ $labels.kind }}s to protect Postgres
          description: '{{ $value | printf "%.1f" }} queries a second find no connection, and their requests get a 503.'
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/shedding.md"

      - alert: LarderPoolFull
        expr: avg_over_time(larder_db_pool_waiting[2m]) >= 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Queries wait for a Postgres connection on {{ $labels.instance }}
          description: '{{ $value | printf "%.1f" }} wait on average. Misses and writes are slower, and more load will be shed.'
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/pool-full.md"

  - name: larder-redis
    rules:
      # The average also catches a breaker that closes only for moments. The second half is an
      # instance that no sentinel or cluster node has told of any shard.
      - alert: LarderBreakerOpen
        expr: |
          avg_over_time(larder_cache_shard_up[1m]) < 0.5
            or label_replace(
              sum without (state) (larder_cache_breaker_state{state="closed"}) == 0
                unless on (job, instance) larder_cache_shard_up,
              "shard", "unknown", "", "")
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis at {{ $labels.shard }}"
          description: Customers are still served, with current data. That server's keys go to Postgres as BYPASS.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/breaker-open.md"

      - alert: LarderCacheErrors
        expr: sum by (job, instance, kind) (rate(larder_cache_errors_total[2m])) > 0.1
        for: 3m
        labels: {severity: ticket}
        annotations:
          summary: "Redis calls keep failing on {{ $labels.instance }}: {{ $labels.kind }}"
          description: '{{ $value | printf "%.1f" }} fail a second, probes included. Requests are answered without Redis.'
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/cache-errors.md"

      - alert: LarderBreakerFlapping
        expr: sum by (job, instance) (increase(larder_cache_breaker_transitions_total{to="open"}[10m])) > 5
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The breaker of {{ $labels.instance }} keeps opening
          description: It opened about {{ $value | printf "%.0f" }} times in ten minutes. Redis answers, but not reliably.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/breaker-flapping.md"

      # One route may hold three quarters of the pool. While Redis is down, the shedding itself alerts.
      - alert: LarderRedisLossWouldOverload
        expr: |
          avg_over_time(larder_redis_loss_load_ratio[5m]) > 0.7
            and rate(larder_redis_saved_seconds_total[5m]) / larder_db_pool_size > 0.1
            and on (job, instance) larder_cache_shard_up == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} would refuse reads if Redis failed"
          description: Without Redis it would need {{ $value | humanizePercentage }} of its Postgres connections. Nothing fails yet.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/redis-loss.md"

      # Each route is compared with its own past. BYPASS is left out: its causes have their own
      # alerts, and a route that can never be cached is BYPASS for good.
      - alert: LarderHitRatioCollapsed
        expr: |
          sum by (job, route) (rate(larder_http_requests_total{cache="hit"}[5m]))
            / (sum by (job, route) (rate(larder_http_requests_total{cache=~"hit|miss"}[5m])) > 1)
          < 0.5 * (
            sum by (job, route) (rate(larder_http_requests_total{cache="hit"}[180m]))
              / sum by (job, route) (rate(larder_http_requests_total{cache=~"hit|miss"}[180m])) > 0.2
          )
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The hit ratio of {{ $labels.route }} has collapsed
          description: It is {{ $value | humanizePercentage }}, under half of its three-hour average. Postgres does the rest.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/hit-ratio-collapsed.md"

  - name: larder-freshness
    rules:
      # At this lag /readyz fails.
      - alert: LarderFeedLag
        expr: larder_feed_lag_seconds > 2
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot follow Postgres"
          description: Its last good poll is {{ $value | humanizeDuration }} old. It is not ready, and serves no ordinary hits.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/feed-lag.md"

      - alert: LarderMissingTriggers
        expr: max by (job) (larder_routes_missing_triggers) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Routes are not cached, because their changes are not logged
          description: >-
            Routes that go to Postgres: {{ $value }}. Their answers are correct. Tables with no working trigger:
            {{- range query "max by (table) (larder_table_missing_trigger)" | sortByLabel "table" }} {{ .Labels.table }}{{ else }} none{{ end }}.
            Run `larder install`.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/missing-triggers.md"

      - alert: LarderAuditMismatch
        expr: sum by (job, instance) (increase(larder_cache_mismatches_total[30m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} served an outdated answer"
          description: A hit differed from Postgres, so its route is no longer cached. The log names it; check its @watch and @reads.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/audit-mismatch.md"

      - alert: LarderChangeLogLarge
        expr: max by (job) (larder_change_log_bytes) > 1024 * 1024 * 1024
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: The change log has grown past 1 GiB
          description: larder.larder_changes takes {{ $value | humanize1024 }}B. Pruning or vacuum is not keeping up.
          runbook_url: "{{ $externalLabels.larder_docs }}/runbooks/change-log-large.md"
