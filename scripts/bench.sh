#!/usr/bin/env bash
# Runs the benchmark for `make bench`, as root, with what it needs.
#
#   BULKHEAD_BIN=FOLDER scripts/bench.sh PROGRAM [ARGUMENT...]
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

[[ -x ${BULKHEAD_BIN:-}/bulkhead ]] || die "set BULKHEAD_BIN to the folder that holds the binaries"
BULKHEAD_BIN=$(realpath "$BULKHEAD_BIN")

need curl
"$(dirname "$0")/test-images.sh"
# Unpacked and not installed, as the package would start a server on port 80.
if ! have nginx; then
    if [[ ! -x $CACHE/nginx/usr/sbin/nginx ]]; then
        mkdir -p "$CACHE/nginx"
        apt_download nginx "$CACHE/nginx"
        dpkg-deb --extract "$CACHE/nginx/nginx.deb" "$CACHE/nginx"
    fi
    PATH=$PATH:$CACHE/nginx/usr/sbin
    nginx -v 2>/dev/null || die "install nginx with your system's package manager, then run this again"
fi

# However the benchmark ends, its janitors remove what it made, and hold this lock meanwhile.
touch "$BULKHEAD_BIN/cleanup.lock"
trap 'flock "$BULKHEAD_BIN/cleanup.lock" true' EXIT
as_root env PATH="$PATH" BULKHEAD_BIN="$BULKHEAD_BIN" ${DOCKER_HOST:+"DOCKER_HOST=$DOCKER_HOST"} "$@"
