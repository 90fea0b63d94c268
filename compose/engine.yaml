# Runs the sandboxes on a second engine, and takes this one's socket from the isolator. The
# set-up and the variables are in docs/engine.md.
#
# The second engine cannot reach into this one's volumes, so what it mounts into sandboxes moves to
# a directory of the host, which the init job closes to everyone else.

x-engine: &engine
  BULKHEAD_SANDBOX_ENGINE: ${BULKHEAD_SANDBOX_ENGINE:?set it to the socket of the second engine}
  BULKHEAD_SHARED_DIR: /var/lib/bulkhead/${COMPOSE_PROJECT_NAME:?set it to the name of this project}

services:
  init:
    environment:
      <<: *engine
      BULKHEAD_SANDBOX_GID: ${BULKHEAD_SANDBOX_GID:?set it to the host gid of root on the second engine}
    volumes:
      - /var/lib/bulkhead/${COMPOSE_PROJECT_NAME}:/bulkhead/shared

  gateway:
    volumes:
      - /var/lib/bulkhead/${COMPOSE_PROJECT_NAME}/control:/bulkhead/control

  isolator:
    environment: *engine
    volumes:
      # An override can replace a mount, but not remove it.
      - /dev/null:/var/run/docker.sock:ro
      # The socket's directory, so that the engine can restart.
      - ${BULKHEAD_SANDBOX_ENGINE}/..:/bulkhead/engine:ro
      - /var/lib/bulkhead/${COMPOSE_PROJECT_NAME}/control:/bulkhead/control
      - /var/lib/bulkhead/${COMPOSE_PROJECT_NAME}/egress:/bulkhead/egress
      - /var/lib/bulkhead/${COMPOSE_PROJECT_NAME}/guest:/bulkhead/guest

  egress-proxy:
    volumes:
      - /var/lib/bulkhead/${COMPOSE_PROJECT_NAME}/egress:/bulkhead/egress
