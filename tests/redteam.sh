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
