# Lends the services' mesh keys to the red team, so that it can play a compromised service.
# `redteam/run.sh` adds this to its throwaway deployment, and never to one that it attaches to.

services:
  redteam:
    volumes:
      - gateway-identity:/bulkhead/identity/gateway:ro
      - isolator-identity:/bulkhead/identity/isolator:ro
      - egress-proxy-identity:/bulkhead/identity/egress-proxy:ro
      - isolator-socket:/bulkhead/sockets/isolator:ro
      - keyvault-socket:/bulkhead/sockets/keyvault:ro
      - egress-proxy-socket:/bulkhead/sockets/egress-proxy:ro
