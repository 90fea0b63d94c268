#!/usr/bin/env bash
# A second engine, configured by daemon.json in the current directory. It runs until stdin closes.
# A line on stdin is `start`, or the name of a signal to send it; each is echoed when it is done.
#
# It has its own network, mounts and processes, so it changes nothing of the host's, and all that it
# started and mounted ends with it. With no bridge, it would delete any docker0 that it could see.
set -euo pipefail

serve() {
    # Ranges for `userns-remap`, and no way to the host's containerd or plugins.
    echo daemon:1000000:65536 >ranges
    mount --bind ranges /etc/subuid
    mount --bind ranges /etc/subgid
    for dir in /run/containerd /run/docker; do
        mkdir -p "$dir"
        mount -t tmpfs tmpfs "$dir"
    done

    local order engine
    while read -r order; do
        case $order in
        start)
            dockerd --config-file daemon.json </dev/null >>log 2>&1 &
            engine=$!
            ;;
        HUP) kill -HUP "$engine" ;;
        *)
            kill "-$order" "$engine"
            wait "$engine" 2>>log || true
            ;;
        esac
        echo "$order"
    done
}

clean_up() {
    find /sys/fs/cgroup -depth -type d -path "*/${PWD##*/}*" -delete || true
    rm -rf "$PWD"
}

if [[ ${PWD##*/} != bulkhead-test-engine-* ]]; then
    echo "engine.sh removes its directory, so only tests/src/engine.rs runs it" >&2
    exit 1
elif ((EUID != 0)); then
    exec sudo -n bash "$0"
elif (($$ == 1)); then
    serve
else
    trap '' INT
    trap clean_up EXIT
    unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0"
fi
