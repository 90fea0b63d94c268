#!/usr/bin/env bash
# Starts the demo posture and has the built-in agent work in a real sandbox.
set -euo pipefail
bulkhead=$1

step() {
  printf '\n$ %s %s\n' "$bulkhead" "$1"
  shift
  "$bulkhead" "$@" </dev/null
}

step "up --demo" up --demo
step 'chat --group dev-agent "Give me the tour."' chat --group dev-agent "Give me the tour."
step "change pending" change pending

printf '\nThe agent asked for a tool, and does not have it until you sign. Try next:\n\n'
printf '  %-42s # %s\n' \
  "$bulkhead change show ID" "see what it asked for" \
  "$bulkhead change approve ID" "sign for it" \
  "$bulkhead chat --group dev-agent" "talk to it again" \
  "$bulkhead audit list" "see all that happened" \
  "$bulkhead redteam" "attack a sandbox from inside" \
  "$bulkhead down --purge" "remove the demo"
