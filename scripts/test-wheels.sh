#!/usr/bin/env bash
# Downloads the wheels that a preset's recipe installs, so that the tests can build it with no
# network, and prints their folder. Nothing in them is run.
#
#   scripts/test-wheels.sh claude|codex
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

requirements=$(dirname "$0")/../compose/presets/${1:?name a preset}/requirements.txt
[[ -f $requirements ]] || die "the preset '$1' installs no wheels"
wheels=$CACHE/wheels/$1-$(sha256sum <"$requirements" | cut -c 1-16)

mkdir -p "$CACHE/wheels"
exec 9>"$CACHE/wheels/lock"
flock 9
if [[ ! -d $wheels ]]; then
    need pip3:python3-pip
    rm -rf "$CACHE/wheels/$1"-*
    pip3 download --quiet --no-cache-dir --no-deps --only-binary :all: \
        --requirement "$requirements" --dest "$wheels.part" >&2
    mv "$wheels.part" "$wheels"
fi
echo "$wheels"
