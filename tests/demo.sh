#!/usr/bin/env bash
# Runs the README's `make demo`, and the commands after it, in a home of its own.
# Arguments go to make; the last is BIN=DIR.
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

# The README's next commands, as written. The last of them purges the demo.
next=$(awk '/^```/ { fence++; next } fence == 3' README.md)
next=${next//bin\/bulkhead/$bulkhead}
shown=$(bash -euc "${next// ID/ $asked}" </dev/null 2>&1) || { echo "$shown"; exit 1; }
grep -qi approved <<<"$shown" || { echo "the README's commands approved nothing: $shown" >&2; exit 1; }
[[ ! -e $BULKHEAD_HOME/trust ]] || { echo "the README's commands left the demo behind" >&2; exit 1; }
