# docker compose up                    Redis and the API; trains the victim on first start
# docker compose run --rm attacker     copies the victim into runs/first
# docker compose run --rm referee      scores that copy
# docs/reference/containers.md lists the variables.
name: gmlaas

x-confined: &confined
  # One user for the API and the attacker: the client key's file has mode 0600.
  user: ${GMLAAS_USER:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  redis:
    <<: *confined
    image: redis:7.4.6-alpine
    user: redis
    # A charge is on disk before its answer leaves, and no counter is ever evicted.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    restart: on-failure # the API answers 503 meanwhile, and recovers by itself
    volumes: ["counts:/data"]
    networks: [store]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 1m

  api:
    <<: *confined
    build: {context: ., dockerfile: Dockerfile.server}
    environment:
      # An empty value leaves the server's default.
      GMLAAS_DATASET: ${GMLAAS_DATASET:-}
      GMLAAS_OUTPUT: ${GMLAAS_OUTPUT:-}
      GMLAAS_RATE: ${GMLAAS_RATE:-}
      GMLAAS_BURST: ${GMLAAS_BURST:-}
      GMLAAS_BUDGET: ${GMLAAS_BUDGET:-}
      GMLAAS_FLIP_AFTER: ${GMLAAS_FLIP_AFTER:-}
      GMLAAS_FLIP_PROB: ${GMLAAS_FLIP_PROB:-}
      GMLAAS_DEFENSE: ${GMLAAS_DEFENSE:-} # such as reprogram, which is fitted on first start
      GMLAAS_DEFENSES: ${GMLAAS_DEFENSES:-}
      GMLAAS_WORKERS: ${GMLAAS_WORKERS:-}
      GMLAAS_REDIS: redis://redis:6379
      # These make the printed curl line work on the host.
      GMLAAS_PUBLIC_URL: http://127.0.0.1:${GMLAAS_PORT:-8000}
      GMLAAS_KEY_READER: docker compose exec -T api cat
    ports: ["127.0.0.1:${GMLAAS_PORT:-8000}:8000"]
    volumes: ["state:/state", "client-key:/keys"]
    networks: [front, store]
    depends_on:
      redis: {condition: service_healthy}
    stop_grace_period: 25s # the server gives open requests 20 s

  attacker:
    <<: *confined
    profiles: [lab]
    build: {context: ., dockerfile: Dockerfile.attacker}
    command: [attack, --budget, "10000", --out, runs/first]
    environment:
      GMLAAS_URL: http://api:8000
      GMLAAS_API_KEY_FILE: /keys/client.key
    volumes: ["client-key:/keys:ro", "./runs:/lab/runs"]
    networks: [front]
    depends_on:
      api: {condition: service_healthy}
      runs-folder: {condition: service_completed_successfully}

  # Docker creates a missing ./runs for root alone. This one command opens it to the attacker and to you.
  runs-folder:
    <<: *confined
    profiles: [lab]
    build: {context: ., dockerfile: Dockerfile.attacker}
    user: "0:0"
    cap_add: [FOWNER]
    entrypoint: [chmod, "1777", /lab/runs]
    volumes: ["./runs:/lab/runs"]
    network_mode: none

  # Scoring needs the victim's weights and test set, which the attacker never sees.
  referee:
    <<: *confined
    profiles: [lab]
    build: {context: ., dockerfile: Dockerfile.server}
    command: [evaluate, runs/first, --victim, /state/models/digits]
    healthcheck: {disable: true}
    volumes: ["state:/state:ro", "./runs:/lab/runs:ro"]
    network_mode: none

networks:
  front:
  store: {internal: true} # Redis has no password, so only the API joins it

volumes:
  counts:
  state:
  client-key:
