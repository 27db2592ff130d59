# The kitchens API with its monitoring, to try on one machine. From the repository root:
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 16) GRAFANA_PASSWORD=$(openssl rand -hex 16)
#   export LARDER_JWT_SECRET=$(openssl rand -hex 32)
#   docker compose -f scripts/docker/compose.yml up --build
#
# Keep the Postgres password: the volume remembers the first one.
name: larder

x-larder: &larder
  build:
    context: ../..
    dockerfile: scripts/docker/Dockerfile
  volumes: ["../../sql/kitchens/routes:/routes:ro"]
  read_only: true
  cap_drop: [ALL]

x-database: &database
  DATABASE_URL: postgres://postgres@postgres/kitchens
  PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for Postgres}

services:
  install:
    <<: *larder
    command: [install]
    environment: *database
    depends_on:
      postgres: {condition: service_healthy}

  larder:
    <<: *larder
    environment:
      <<: *database
      REDIS_URL: redis://redis
      LARDER_JWT_SECRET: ${LARDER_JWT_SECRET:?choose a secret of 32 bytes or more}
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    restart: unless-stopped
    depends_on:
      install: {condition: service_completed_successfully}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_DB: kitchens
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for Postgres}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ../../sql/kitchens/schema.sql:/docker-entrypoint-initdb.d/schema.sql:ro
    healthcheck:
      # Over TCP, because the server that loads the schema listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../../grafana/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../grafana/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    volumes: ["../../grafana/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro"]
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the admin user of Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
    volumes:
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/dashboard.json:/etc/grafana/dashboards/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  postgres:
