route:
  receiver: webhook
  # One notification for an outage, however many instances see it.
  group_by: [alertname]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 24h
  routes:
    # Give this route your pager as its receiver.
    - matchers: ['severity="page"']
      receiver: webhook
      repeat_interval: 1h

receivers:
  - name: webhook
    webhook_configs:
      # A placeholder: nobody is told until you replace it.
      - url: http://127.0.0.1:5001/alerts
        send_resolved: true
