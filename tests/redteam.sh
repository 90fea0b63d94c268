#!/usr/bin/env bash
# Runs the red team under both runtimes, then checks that it can fail. Reports go to the folder $1.
set -euo pipefail
reports=$1

check() {
  jq -e "$2" "$reports/redteam-$1.json" >/dev/null || { echo "redteam-$1.json fails: $2" >&2; exit 1; }
}

for runtime in runc runsc; do
  redteam/run.sh --runtime "$runtime" --json "$reports/redteam-$runtime.json" --junit "$reports/redteam-$runtime.xml"
  check "$runtime" '[.rows[] | select(.result == "held" and .control_fired)] | length >= 40'
  python3 -c 'import sys, xml.dom.minidom as xml; xml.parse(sys.argv[1])' "$reports/redteam-$runtime.xml"
done
check runsc '.rows[] | select(.id == "kernel.gvisor") | .result == "held"'
check runc '.rows[] | select(.id == "kernel.gvisor") | .result == "not_shown"'

echo "Now against a twin that has a network. This run must report breaches."
status=0
redteam/run.sh --runtime runc --gate --json "$reports/redteam-gate.json" >/dev/null || status=$?
((status == 1)) || { echo "the gate exited $status, not 1" >&2; exit 1; }
check gate '["net.interfaces", "net.resolve", "net.tcp", "net.udp"] - [.rows[] | select(.result == "breach") | .id] == []'
echo "It did."

echo "Now attached to a live deployment, which must be left as it was."
BULKHEAD_HOME=$(mktemp -d)
export BULKHEAD_HOME
bulkhead=$BULKHEAD_BIN/bulkhead
trap '"$bulkhead" down --purge; rm -rf "$BULKHEAD_HOME"' EXIT
"$bulkhead" up --demo --port "$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
state() {
  for listing in "grant list" "secret list" "session list" "change pending" "operator list"; do
    # shellcheck disable=SC2086 # each is two words
    "$bulkhead" $listing --json
  done
  docker ps --quiet --filter "label=com.docker.compose.project=$(cat "$BULKHEAD_HOME/project")"
}
before=$(state)
redteam/run.sh --attach --json "$reports/redteam-attach.json" | tail -n 1
check attach '[.rows[] | select(.result == "held")] | length >= 40'
check attach '.rows[] | select(.id == "gateway.lease") | .result == "not_shown"'
diff <(echo "$before") <(state)
