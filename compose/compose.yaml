# The hardened posture. Add demo.yaml for the demo.
#
# What a service can reach is what it mounts: its own state and key, the socket that it serves,
# and read-only, the sockets that it calls.

x-sealed: &sealed
  image: ${BULKHEAD_IMAGE:-bulkhead-services:local}
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *sealed
  restart: unless-stopped
  pids_limit: 512
  ulimits:
    core: 0
    nofile: 16384
  logging:
    driver: json-file
    options: { max-size: 10m, max-file: "3" }
  depends_on:
    init:
      condition: service_completed_successfully

x-health: &health
  interval: 15s
  timeout: 5s
  retries: 3

services:
  # Issues the mesh's certificates and exits, taking the CA's key with it.
  init:
    <<: *sealed
    build:
      context: ${BULKHEAD_BIN:-../bin}
      dockerfile: ../compose/Dockerfile
    pull_policy: ${BULKHEAD_PULL_POLICY:-build}
    entrypoint: [/bin/bulkhead-init]
    network_mode: none
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    # Never the engine's default, which may send logs off the host. A backup prints every key, and
    # runs with `none`.
    logging:
      driver: ${BULKHEAD_INIT_LOG_DRIVER:-json-file}
    environment:
      BULKHEAD_POSTURE: hardened
      BULKHEAD_OPERATOR: ${BULKHEAD_FIRST_OPERATOR:-alice}
      BULKHEAD_LISTEN: ${BULKHEAD_LISTEN:-127.0.0.1}
      BULKHEAD_PORT: ${BULKHEAD_PORT:-8787}
      BULKHEAD_DASHBOARD_PORT: ${BULKHEAD_DASHBOARD_PORT:-8788}
    volumes:
      - ${BULKHEAD_HOME:-~/.bulkhead}:/bulkhead/home
      # If the engine had to create the folder above, it goes to whoever owns this file.
      - ./compose.yaml:/bulkhead/owner:ro
      - master-key:/bulkhead/master
      - session-control:/bulkhead/control
      - session-egress:/bulkhead/egress
      - guest:/bulkhead/guest
      - gateway-identity:/bulkhead/identity/gateway
      - gateway-socket:/bulkhead/sockets/gateway
      - gateway-state:/bulkhead/state/gateway
      - isolator-identity:/bulkhead/identity/isolator
      - isolator-socket:/bulkhead/sockets/isolator
      - isolator-state:/bulkhead/state/isolator
      - keyvault-identity:/bulkhead/identity/keyvault
      - keyvault-socket:/bulkhead/sockets/keyvault
      - keyvault-state:/bulkhead/state/keyvault
      - egress-proxy-identity:/bulkhead/identity/egress-proxy
      - egress-proxy-socket:/bulkhead/sockets/egress-proxy
      - egress-proxy-state:/bulkhead/state/egress-proxy
      - collector-identity:/bulkhead/identity/collector
      - collector-socket:/bulkhead/sockets/collector
      - dashboard-identity:/bulkhead/identity/dashboard

  gateway:
    <<: *service
    entrypoint: [/bin/bulkhead-gateway]
    user: "10001:10001"
    networks: [api]
    ports:
      - ${BULKHEAD_LISTEN:-127.0.0.1}:${BULKHEAD_PORT:-8787}:8787
    environment:
      BULKHEAD_LOG: ${BULKHEAD_LOG:-info}
      BULKHEAD_LISTEN: ${BULKHEAD_LISTEN:-127.0.0.1}
      BULKHEAD_AUDIT_MAX_RECORDS: ${BULKHEAD_AUDIT_MAX_RECORDS:-1000000}
    healthcheck:
      <<: *health
      test: [CMD, /bin/bulkhead-gateway, health]
    volumes:
      - ${BULKHEAD_HOME:-~/.bulkhead}/trust:/bulkhead/trust:ro
      - ${BULKHEAD_HOME:-~/.bulkhead}/config/gateway:/bulkhead/config/gateway:ro
      - gateway-identity:/bulkhead/identity/gateway:ro
      - gateway-socket:/bulkhead/sockets/gateway
      - gateway-state:/bulkhead/state/gateway
      - session-control:/bulkhead/control
      - isolator-socket:/bulkhead/sockets/isolator:ro
      - keyvault-socket:/bulkhead/sockets/keyvault:ro
      - egress-proxy-socket:/bulkhead/sockets/egress-proxy:ro
      - collector-socket:/bulkhead/sockets/collector:ro

  isolator:
    <<: *service
    entrypoint: [/bin/bulkhead-isolator]
    user: "10002:10002"
    # The Docker socket's group, and the two groups that it makes socket directories for.
    group_add: ["${BULKHEAD_DOCKER_GID:-docker}", "10001", "10004"]
    network_mode: none
    environment:
      BULKHEAD_LOG: ${BULKHEAD_LOG:-info}
      BULKHEAD_MAX_SESSIONS: ${BULKHEAD_MAX_SESSIONS:-128}
      BULKHEAD_POOL_SIZE: ${BULKHEAD_POOL_SIZE:-2}
      BULKHEAD_MIN_FREE_MIB: ${BULKHEAD_MIN_FREE_MIB:-1024}
    healthcheck:
      <<: *health
      test: [CMD, /bin/bulkhead-isolator, health]
    volumes:
      - ${BULKHEAD_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - ${BULKHEAD_HOME:-~/.bulkhead}/trust:/bulkhead/trust:ro
      - isolator-identity:/bulkhead/identity/isolator:ro
      - isolator-socket:/bulkhead/sockets/isolator
      - isolator-state:/bulkhead/state/isolator
      - session-control:/bulkhead/control
      - session-egress:/bulkhead/egress
      - guest:/bulkhead/guest
      - collector-socket:/bulkhead/sockets/collector:ro

  keyvault:
    <<: *service
    entrypoint: [/bin/bulkhead-keyvault]
    user: "10003:10003"
    network_mode: none
    environment:
      BULKHEAD_LOG: ${BULKHEAD_LOG:-info}
    healthcheck:
      <<: *health
      test: [CMD, /bin/bulkhead-keyvault, health]
    volumes:
      - master-key:/bulkhead/master
      - ${BULKHEAD_HOME:-~/.bulkhead}/trust:/bulkhead/trust:ro
      - keyvault-identity:/bulkhead/identity/keyvault:ro
      - keyvault-socket:/bulkhead/sockets/keyvault
      - keyvault-state:/bulkhead/state/keyvault
      - collector-socket:/bulkhead/sockets/collector:ro

  egress-proxy:
    <<: *service
    entrypoint: [/bin/bulkhead-egress-proxy]
    user: "10004:10004"
    # So that local models and corporate proxies work. It listens on no port.
    network_mode: host
    environment:
      BULKHEAD_LOG: ${BULKHEAD_LOG:-info}
      BULKHEAD_OWN_PORTS: ${BULKHEAD_PORT:-8787},${BULKHEAD_DASHBOARD_PORT:-8788},8787,8788
    healthcheck:
      <<: *health
      test: [CMD, /bin/bulkhead-egress-proxy, health]
    volumes:
      - ${BULKHEAD_HOME:-~/.bulkhead}/trust:/bulkhead/trust:ro
      - ${BULKHEAD_HOME:-~/.bulkhead}/config/egress-proxy:/bulkhead/config/egress-proxy:ro
      - egress-proxy-identity:/bulkhead/identity/egress-proxy:ro
      - egress-proxy-socket:/bulkhead/sockets/egress-proxy
      - egress-proxy-state:/bulkhead/state/egress-proxy
      - session-egress:/bulkhead/egress
      - keyvault-socket:/bulkhead/sockets/keyvault:ro
      - collector-socket:/bulkhead/sockets/collector:ro

  # Keeps recent traces in memory. It holds no authority, and nothing waits for it.
  collector:
    <<: *service
    entrypoint: [/bin/bulkhead-collector]
    user: "10006:10006"
    # So that it can forward to a local Jaeger. It listens on no port.
    network_mode: host
    environment:
      BULKHEAD_LOG: ${BULKHEAD_LOG:-info}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
      OTEL_EXPORTER_OTLP_PROTOCOL: ${OTEL_EXPORTER_OTLP_PROTOCOL:-}
      OTEL_EXPORTER_OTLP_HEADERS: ${OTEL_EXPORTER_OTLP_HEADERS:-}
    healthcheck:
      <<: *health
      test: [CMD, /bin/bulkhead-collector, health]
    volumes:
      - collector-identity:/bulkhead/identity/collector:ro
      - collector-socket:/bulkhead/sockets/collector

  # A client of the gateway, with a token that can only read.
  dashboard:
    <<: *service
    entrypoint: [/bin/bulkhead-dashboard]
    user: "10007:10007"
    networks: [api]
    ports:
      - 127.0.0.1:${BULKHEAD_DASHBOARD_PORT:-8788}:8788
    environment:
      BULKHEAD_DASHBOARD_PORT: ${BULKHEAD_DASHBOARD_PORT:-8788}
    volumes:
      - ${BULKHEAD_HOME:-~/.bulkhead}/trust:/bulkhead/trust:ro
      - dashboard-identity:/bulkhead/identity/dashboard:ro

  # Attacks this deployment from inside a sandbox: `docker compose --profile redteam run redteam`.
  # It acts as the operator, and builds its weakened twins on the engine.
  redteam:
    <<: *sealed
    profiles: [redteam]
    entrypoint: [/bin/bulkhead-redteam, --inside]
    cap_add: [DAC_OVERRIDE]
    network_mode: host
    environment:
      BULKHEAD_HOME: /bulkhead/home
    volumes:
      - ${BULKHEAD_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - ${BULKHEAD_HOME:-~/.bulkhead}:/bulkhead/home:ro
      - redteam-decoys:/bulkhead/decoys

networks:
  # For the gateway and the dashboard. With no masquerading, nothing beyond this host answers them.
  api:
    driver_opts:
      com.docker.network.bridge.enable_ip_masquerade: "false"

volumes:
  master-key:
  session-control:
  session-egress:
  guest:
  redteam-decoys:
  gateway-identity:
  gateway-socket:
  gateway-state:
  isolator-identity:
  isolator-socket:
  isolator-state:
  keyvault-identity:
  keyvault-socket:
  keyvault-state:
  egress-proxy-identity:
  egress-proxy-socket:
  egress-proxy-state:
  collector-identity:
  collector-socket:
  dashboard-identity:
