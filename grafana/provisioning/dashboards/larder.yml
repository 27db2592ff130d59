apiVersion: 1
providers:
  - name: larder
    type: file
    options:
      # The folder that holds dashboard.json.
      path: /etc/grafana/dashboards
