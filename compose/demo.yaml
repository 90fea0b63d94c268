# The demo posture: a scripted offline model, runc where there is no gVisor, and approval by token.
#
#   docker compose -f compose/compose.yaml -f compose/demo.yaml up

services:
  init:
    environment:
      BULKHEAD_POSTURE: demo
    volumes:
      - demo-model:/bulkhead/sockets/demo-model
      - demo-model-key:/bulkhead/identity/demo-model

  demo-model:
    image: ${BULKHEAD_IMAGE:-bulkhead-services:local}
    pull_policy: never
    entrypoint: [/bin/bulkhead-demo-model]
    command:
      - --listen=unix:/bulkhead/sockets/demo-model/model.sock
      - --key-file=/bulkhead/identity/demo-model/key
    user: "10005:10005"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    network_mode: none
    restart: unless-stopped
    depends_on:
      init:
        condition: service_completed_successfully
    volumes:
      - demo-model:/bulkhead/sockets/demo-model
      - demo-model-key:/bulkhead/identity/demo-model:ro

  egress-proxy:
    depends_on:
      demo-model:
        condition: service_started
    volumes:
      - demo-model:/bulkhead/sockets/demo-model:ro

volumes:
  demo-model:
  demo-model-key:
