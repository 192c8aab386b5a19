# The example application of workers/. docs/deployment.md has the commands.
# The passwords are for trying it out, and every port is on loopback.
name: handoff-mq

x-settings: &settings
  HANDOFF_MQ_STORE: postgresql://handoff:handoff@postgres:5432/handoff
  HANDOFF_MQ_BROKER: amqp://handoff:handoff@rabbitmq:5672/
  MAIL_URL: http://mail:8025/

x-shared-between-services: &shared
  <<: *settings
  HANDOFF_MQ_NAMESPACE: separate
  HANDOFF_MQ_TRANSIT: redis://transit:6379/0
  HANDOFF_MQ_SIGNING_KEYS: for-trying-it-out-only

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 10s
  retries: 12

x-image: &image
  build:
    context: .
    dockerfile: workers/Dockerfile

x-tool: &tool
  <<: *image
  environment: *settings
  depends_on:
    rabbitmq: { condition: service_healthy }
    redis: { condition: service_healthy }
    postgres: { condition: service_healthy }

x-daemon: &daemon
  <<: *tool
  restart: unless-stopped
  stop_grace_period: 25s # longer than --grace
  healthcheck:
    <<: *healthcheck
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]

services:
  rabbitmq:
    image: rabbitmq:4.2.5-management
    hostname: rabbitmq # its data is filed under this name
    environment:
      RABBITMQ_DEFAULT_USER: handoff
      RABBITMQ_DEFAULT_PASS: handoff
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity]

  redis:
    image: redis:8.8.0
    command: redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *healthcheck
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  postgres:
    image: postgres:18.6
    environment:
      POSTGRES_USER: handoff
      POSTGRES_PASSWORD: handoff
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, handoff]

  mail:
    <<: *image
    command: python -m workers.mail_provider 0.0.0.0 8025
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8025/')"]

  api: &api
    <<: *tool
    command: python -m uvicorn workers.api:app --host 0.0.0.0 --port 8000
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/')"]

  relay:
    <<: *daemon
    command: handoff-mq relay --metrics-host 0.0.0.0 --metrics-port 9464
    ports: ["127.0.0.1:9464:9464"]

  agent:
    <<: *daemon
    command: handoff-mq worker workers.agent:mq --no-relay --metrics-host 0.0.0.0 --metrics-port 9464
    ports: ["127.0.0.1:9465:9464"]

  # The profile "separate": the API on PostgreSQL and the agent on Redis, with neither holding the
  # other's address. They share RabbitMQ and a transit store.
  transit:
    image: redis:8.8.0
    profiles: [separate]
    healthcheck:
      <<: *healthcheck
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  separate-agent:
    <<: *daemon
    profiles: [separate]
    command: handoff-mq worker workers.agent:mq --metrics-host 0.0.0.0 --metrics-port 9464
    ports: ["127.0.0.1:9466:9464"]
    environment:
      <<: *shared
      HANDOFF_MQ_SERVICE: agent
      HANDOFF_MQ_STORE: redis://redis:6379/0
    depends_on:
      mail: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }
      redis: { condition: service_healthy }
      transit: { condition: service_healthy }

  separate-relay:
    <<: *daemon
    profiles: [separate]
    command: handoff-mq relay --metrics-host 0.0.0.0 --metrics-port 9464
    ports: ["127.0.0.1:9467:9464"]
    environment: &desk
      <<: *shared
      HANDOFF_MQ_SERVICE: desk
      HANDOFF_MQ_STORE: postgresql://handoff:handoff@postgres:5432/handoff

  separate-api:
    <<: *api
    profiles: [separate]
    ports: ["127.0.0.1:8001:8000"]
    environment: *desk
    depends_on:
      separate-agent: { condition: service_healthy }
      separate-relay: { condition: service_healthy }

  replay:
    <<: *tool
    profiles: [tools]
    command: handoff-mq dlq replay --all

volumes:
  rabbitmq:
  redis:
  postgres:
