#!/usr/bin/env bash
# Uses the installed command $1 as a newcomer would: not as root, from an empty folder, with nothing
# set. Then checks that a purge leaves nothing. Other arguments go to the red team.
set -euo pipefail
installed=$1
shift

scratch=$(mktemp -d)
mkdir "$scratch"/{path,home,tmp,empty}
ln -s "$installed" "$scratch/path/bulkhead"
cd "$scratch/empty"
become=()
if ((EUID == 0)); then
  chown -hR 54321:54321 "$scratch"
  become=(setpriv --reuid 54321 --regid 54321 --groups "$(stat -Lc %g /var/run/docker.sock)")
fi
as_user() {
  "${become[@]}" env -i PATH="$scratch/path:/usr/local/bin:/usr/bin:/bin" HOME="$scratch/home" \
    TMPDIR="$scratch/tmp" BULKHEAD_HOME="$scratch/home/state" "$@" </dev/null
}
fail() { echo "$*" >&2 && exit 1; }
trap 'as_user bulkhead down --purge >/dev/null; rm -rf "$scratch"' EXIT

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
id=$(as_user bulkhead up --demo --port "$port" --json | jq -er .id)
project=$(cat "$scratch/home/state/project")
as_user bulkhead chat --group dev-agent marco | grep -F marco
status=0
as_user bulkhead redteam --json "$@" >"$scratch/report" || status=$?
echo "the red team exited $status"
jq -er '.rows | group_by(.result)[] | "\(length) \(.[0].result)"' "$scratch/report"
as_user bulkhead down --purge

left=$(
  find "$scratch"/{home,tmp,empty} -mindepth 1
  docker image ls --quiet "$project-services"
  for label in "com.docker.compose.project=$project" "dev.bulkhead.deployment=$id"; do
    docker ps --all --quiet --filter "label=$label"
    for kind in volume network image; do docker "$kind" ls --quiet --filter "label=$label"; done
  done
)
[[ -z $left ]] || fail "the purge left: $left"
echo "nothing is left"
