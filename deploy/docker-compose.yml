# The whole mesh on one machine, on CPU. docs/deployment.md explains the variables.
#
#   docker compose -f deploy/docker-compose.yml up --build --scale grammar=3

name: replique

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-service: &service
  init: true
  restart: unless-stopped
  read_only: true
  # Compiled kernels are cached here and loaded as libraries.
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 45s

x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 2m

services:
  gateway:
    <<: *service
    image: replique-gateway
    build: {context: .., dockerfile: deploy/Dockerfile.gateway}
    command: [gateway, *model, --workers, "worker:9000", --host, 0.0.0.0, --port, "8000"]
    environment: [REPLIQUE_API_KEY, REPLIQUE_RPC_SECRET, HF_TOKEN]
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["models:/models"]
    depends_on:
      worker: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, replique, health, "http://127.0.0.1:8000"]

  worker:
    <<: *service
    image: replique-worker
    build: {context: .., dockerfile: deploy/Dockerfile.worker}
    command:
      - worker
      - *model
      - --listen=0.0.0.0:9000
      - --metrics-listen=0.0.0.0:9090
      - --grammar=grammar:9001
    environment: [REPLIQUE_RPC_SECRET, HF_TOKEN]
    volumes: ["models:/models"]
    depends_on:
      grammar: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, replique, health, "127.0.0.1:9000"]
      start_period: 30m  # The first start downloads the model.

  # No name and no published port, so it scales: workers find every replica through DNS.
  grammar:
    <<: *service
    image: replique-grammar
    build: {context: .., dockerfile: deploy/Dockerfile.grammar}
    command: [grammar, "--listen=0.0.0.0:9001", "--metrics-listen=0.0.0.0:9090"]
    environment:
      - REPLIQUE_RPC_SECRET
      - REPLIQUE_REDIS_URL=redis://:${REDIS_PASSWORD:-}@redis:6379
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, replique, health, "127.0.0.1:9001"]

  # Only a cache: nothing is saved, and the oldest entries make room.
  redis:
    <<: *service
    image: redis:7-alpine
    user: redis
    command:
      - redis-server
      - --port
      - "6379"
      - --requirepass
      - ${REDIS_PASSWORD:-}
      - --save
      - ""
      - --maxmemory
      - 1gb
      - --maxmemory-policy
      - allkeys-lru
    environment: ["REDISCLI_AUTH=${REDIS_PASSWORD:-}"]
    healthcheck:
      <<: *probe
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]

volumes:
  models:
