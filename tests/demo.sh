#!/usr/bin/env bash
# Runs the README's `make demo` in a home of its own. Arguments go to make; the last is BIN=DIR.
set -euo pipefail
last=${!#}
bulkhead=${last#BIN=}/bulkhead

BULKHEAD_HOME=$(mktemp -d)
BULKHEAD_PORT=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export BULKHEAD_HOME BULKHEAD_PORT
trap '"$bulkhead" down --purge; rm -rf "$BULKHEAD_HOME"' EXIT

shown=$(make demo "$@" 2>&1) || { echo "$shown"; exit 1; }
echo "$shown"

asked=$("$bulkhead" change pending --json | jq -er '.[] | select(.requester_kind == "agent") | .id')
for expected in "Sandboxes run under gVisor" "notes.md" "$asked" "change approve"; do
  grep -qF -- "$expected" <<<"$shown" || { echo "make demo did not show: $expected" >&2; exit 1; }
done
