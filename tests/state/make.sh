#!/usr/bin/env bash
# Saves a small deployment in the formats of the command $1, as a fixture that every later build must
# open: see tests/tests/e2e/upgrade.rs. Its keys are dummies, made here and used for nothing else.
#
# Run it after raising Deployment::VERSION. The fixture of a released version is never replaced.
set -euo pipefail
bulkhead=$(realpath "${1:?name the bulkhead command}")
here=$(realpath "$(dirname "$0")")

# Sockets, certificates and the guest are made again at every start.
VOLUMES=(master-key gateway-identity demo-model-key {gateway,isolator,keyvault,egress-proxy}-state)
YEAR_2200_MICROS=7258118400000000

scratch=$(mktemp -d)
export BULKHEAD_HOME=$scratch/home
trap '"$bulkhead" down --purge; rm -rf "$scratch"' EXIT
cd "$scratch"

id_from() { "$bulkhead" --json "$@" </dev/null | jq -er .id; }
approve() { "$bulkhead" change approve "$(id_from change submit "$@")" </dev/null; }
in_volume() { docker run --rm -i --network none --volume "$1:/volume" bulkhead-test-busybox sh -ec "cd /volume; $2"; }

"$bulkhead" up --demo --port "$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
project=$(cat home/project)
in_volume "${project}_demo-model-key" "cat key" </dev/null | "$bulkhead" secret set dummy --host http://demo-model.test
cat >policy.toml <<'POLICY'
group = "fixture"
workspace = "disk"
enabled_tools = ["read", "write"]

[[model]]
api = "anthropic"
base_url = "http://demo-model.test"
secret = "dummy"
POLICY
approve --file policy.toml
approve --group fixture --kind egress --value revoked.test
"$bulkhead" grant revoke "$("$bulkhead" grant list --group fixture --json | jq -er '.[] | select(.kind == "egress") | .id')"
"$bulkhead" change submit --group fixture --kind egress --value pending.test

"$bulkhead" chat --group fixture 'call write_file {"path":"work.txt","content":"from the fixture"}' </dev/null
chat=$("$bulkhead" session list --json | jq -er '.[0].id')
mkdir folder
echo "copied in" >folder/file.txt
copy=$(id_from run --group fixture -C folder --detach -- /.bulkhead/bin/guest --help)
echo "changed inside" >file.txt
"$bulkhead" session stop "$copy"
"$bulkhead" cp file.txt "$copy:file.txt"

mkdir -p fixture/{volumes,workspaces}
jq -n --arg chat "$chat" --arg copy "$copy" --argjson usage "$("$bulkhead" usage --json)" \
  --argjson records "$("$bulkhead" audit list --json)" '$ARGS.named' >fixture/facts.json
"$bulkhead" down

# A pending change lasts a day, and these must outlast the fixture.
in_volume "${project}_gateway-state" "tar -c ." </dev/null | tar -x --no-same-owner --one-top-level=gateway
sqlite3 gateway/state.db "UPDATE changes SET expires = $YEAR_2200_MICROS WHERE decided IS NULL"
in_volume "${project}_gateway-state" "cat >state.db; rm -f state.db-wal state.db-shm" <gateway/state.db

for volume in "${VOLUMES[@]}"; do
  in_volume "${project}_$volume" "rm -f mesh.pem; tar -c ." </dev/null >"fixture/volumes/$volume.tar"
done
for session in "$chat" "$copy"; do
  volume=$(docker volume ls --quiet --filter "label=dev.bulkhead.session=$session")
  in_volume "$volume" "tar -c ." </dev/null >"fixture/workspaces/$volume.tar"
done
mkdir fixture/home
cp -a home/{trust,operators,workspaces} fixture/home
echo "Every key here is a dummy, and public. Never use this state but in a test." >fixture/DUMMY-KEYS

version=$(sed -n 's/^version = //p' home/trust/deployment.toml)
tar -c --sort name --owner 0 --group 0 --numeric-owner -C fixture . | gzip -9n >"$here/v$version-dummy-keys.tar.gz"
"$here/formats.sh" >"$here/v$version-formats.txt"
