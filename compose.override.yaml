# Makes a bare `docker compose up` compile in a builder image, so that a fresh clone needs no Rust.
# `make build` writes an .env that names compose/compose.yaml alone, and this file is then not read.

services:
  init:
    build:
      context: .
      dockerfile: compose/builder.Dockerfile
      args:
        BUILDER: ${BULKHEAD_BUILDER_IMAGE:-rust:1.95-bookworm}
        PROFILE: ${BULKHEAD_BUILD_PROFILE:-release}

  # A builder cannot see the Docker socket's group. So this container starts as root, reads it from
  # the socket, and becomes the isolator's user with no capabilities before the isolator runs.
  isolator:
    entrypoint: [/bin/bulkhead-init, as-isolator]
    user: "0:0"
    cap_add: [SETGID, SETUID]
    healthcheck:
      test: [CMD, /bin/bulkhead-init, as-isolator, health]
