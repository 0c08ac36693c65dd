# The production shape on one host: `docker compose up --build`. See docs/how-to/deploy.md.
# Then make the first key: docker compose exec api queue-service keys create default --admin
# With an NVIDIA GPU: SETTINGS=./deploy/settings.gpu.yaml docker compose --profile gpu up --build
name: queue-service

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 60s

x-service: &service
  build: &build
    context: .
    target: service
    args: [TORCH_BACKEND]
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    QS_CONFIG: /etc/queue-service/settings.yaml
    QS_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    QS_POSTGRES__URL: postgresql://queue_service@postgres:5432/queue_service
    QS_RAY__ADDRESS: ray-head:6379
    QS_RAY__LABELS: "{queue-service/node: cpu}"
    PGPASSFILE: /secrets/pgpass
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN_PATH: /secrets/ray-token
    RAY_USAGE_STATS_ENABLED: "0"
    HF_TOKEN:
  volumes:
    - ${SETTINGS:-./deploy/settings.yaml}:/etc/queue-service/settings.yaml:ro
    - secrets:/secrets:ro
    - models:/home/queue/.cache

x-ray-node: &ray-node
  <<: *service
  shm_size: 1gb
  # Ray drains a node for up to 30 s.
  stop_grace_period: 1m
  depends_on:
    ray-head: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, ray, health-check, --address=ray-head:6379]

# Actors' lines go to the log of their node's container, whichever `workers` started them.
x-worker-environment: &worker-environment
  <<: *environment
  RAY_LOG_TO_STDERR: "1"
  RAY_BACKEND_LOG_LEVEL: warning
  RAY_LOGGER_LEVEL: warning

services:
  # Makes Postgres's password and Ray's token on the first start, so that neither has a default.
  secrets:
    <<: *service
    restart: "no"
    command: [sh, /make-secrets.sh, /secrets]
    network_mode: none
    volumes:
      - ./deploy/make-secrets.sh:/make-secrets.sh:ro
      - secrets:/secrets

  kafka:
    image: apache/kafka:4.3.2
    restart: unless-stopped
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_MESSAGE_MAX_BYTES: 67108864
      # With no replica to fall back on, only fsync makes a 202 outlive a power cut.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]

  postgres:
    image: postgres:18
    restart: unless-stopped
    # An error's detail would put the row, and so a prompt, in the log.
    command: >
      postgres -c max_connections=300 -c log_error_verbosity=terse -c log_parameter_max_length=0
    shm_size: 256mb
    stop_grace_period: 1m
    environment:
      POSTGRES_USER: queue_service
      POSTGRES_DB: queue_service
      POSTGRES_PASSWORD_FILE: /secrets/postgres-password
    volumes: ["postgres:/var/lib/postgresql", "secrets:/secrets:ro"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      # Over TCP: during its first start, the image runs a passing server on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=queue_service]

  migrate:
    <<: *service
    restart: "no"
    command: [queue-service, migrate]
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}

  api:
    <<: *service
    command: [queue-service, api, --host=0.0.0.0, --port=8000]
    # Loopback only: a key must not cross a network without TLS, which a proxy in front adds.
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/readyz", timeout=8)

  ray-head:
    <<: *ray-node
    command: >
      ray start --block --head --port=6379 --num-cpus=0 --object-store-memory=268435456
      --include-dashboard=false --disable-usage-stats
    depends_on:
      secrets: {condition: service_completed_successfully}

  ray-worker:
    <<: *ray-node
    environment: *worker-environment
    command: >
      ray start --block --address=ray-head:6379 --object-store-memory=268435456
      --labels=queue-service/node=cpu --disable-usage-stats

  ray-gpu-worker:
    <<: *ray-node
    profiles: [gpu]
    environment: *worker-environment
    build:
      <<: *build
      target: gpu
    command: >
      ray start --block --address=ray-head:6379 --object-store-memory=268435456
      --disable-usage-stats
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  workers:
    <<: *ray-node
    # A Ray driver needs a node in its own container.
    command:
      - sh
      - -c
      - >
        ray start --address=ray-head:6379 --num-cpus=0 --object-store-memory=268435456
        --disable-usage-stats && exec queue-service workers --drain-on-exit
    depends_on:
      migrate: {condition: service_completed_successfully}
      ray-worker: {condition: service_healthy}

volumes:
  kafka:
  models:
  postgres:
  secrets:
