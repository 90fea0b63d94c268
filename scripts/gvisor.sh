#!/usr/bin/env bash
# Installs gVisor and registers it with the running Docker engine as the runtime `runsc`.
# The engine is reloaded, never restarted, so its containers keep running.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

# A sandbox reaches the host through Unix sockets, and has no network.
ARGUMENTS='["--host-uds=open", "--network=none"]'
RELOAD_SECONDS=30

main() {
    need jq pgrep:procps
    docker info >/dev/null || die "cannot reach the Docker engine; start it, or join the docker group"
    if registered; then
        say "runsc is registered"
        return
    fi
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT

    find_engine
    have runsc || install_runsc
    add_runtime
    as_owner kill -HUP "$pid"

    local deadline=$((SECONDS + RELOAD_SECONDS))
    until registered; do
        ((SECONDS < deadline)) || die "the engine did not take runsc from $config; see its log"
        sleep 0.2
    done
    say "registered runsc in $config"
}

registered() {
    local path
    path=$(docker info --format '{{json .Runtimes}}' | jq -r --argjson wanted "$ARGUMENTS" \
        '.runsc | select($wanted - (.runtimeArgs // []) == []) | .path')
    [[ -n $path ]] && have "$path"
}

# Sets `pid`, `owner` and `config` for the engine that `docker` talks to.
find_engine() {
    local endpoint candidate found=()
    endpoint=$(docker context inspect --format '{{.Endpoints.docker.Host}}')
    [[ $endpoint == unix://* ]] || die "the engine at $endpoint is remote; run this script on its host"
    owner=0
    [[ $(docker info --format '{{.SecurityOptions}}') != *rootless* ]] || owner=$EUID

    mapfile -t found < <(pgrep -x -u "$owner" dockerd)
    if ((${#found[@]} > 1)); then
        # Of several engines, ours is the one that keeps its data where `docker info` says.
        local root all=("${found[@]}")
        root=$(docker info --format '{{.DockerRootDir}}')
        found=()
        for candidate in "${all[@]}"; do
            [[ -z $(as_owner find "/proc/$candidate/fd" -lname "$root/volumes/metadata.db") ]] ||
                found+=("$candidate")
        done
    fi
    ((${#found[@]} == 1)) || die "cannot tell which dockerd serves $endpoint; add the runtime" \
        "runsc to its daemon.json yourself, with \"runtimeArgs\": $ARGUMENTS, and reload it"
    pid=${found[0]}

    config=$(tr '\0' '\n' <"/proc/$pid/cmdline" |
        sed -n -e 's/^--config-file=//p' -e '/^--config-file$/{n;p}' | tail -n 1)
    if [[ -z $config ]]; then
        config=/etc/docker/daemon.json
        ((owner == 0)) || config=${XDG_CONFIG_HOME:-$HOME/.config}/docker/daemon.json
    fi
    [[ $config == /* ]] || config=/proc/$pid/cwd/$config
    config=$(as_owner realpath -m "$config")
}

as_owner() {
    if ((owner == EUID)); then "$@"; else as_root "$@"; fi
}

install_runsc() {
    have apt-get || die "install runsc (https://gvisor.dev/docs/user_guide/install/), then run this again"
    apt_download runsc "$scratch" ||
        die "apt has no runsc; install it (https://gvisor.dev/docs/user_guide/install/), then run this again"
    # Some builds have an install hook that rewrites daemon.json and restarts the engine.
    if dpkg-deb --info "$scratch/runsc.deb" postinst >/dev/null 2>&1; then
        say "the runsc package has an install hook, so only its program is copied; apt will not update it"
        dpkg-deb --extract "$scratch/runsc.deb" "$scratch/runsc"
        as_root install -m 0755 "$scratch/runsc/usr/bin/runsc" /usr/local/bin/runsc
    else
        apt_install runsc
    fi
}

# Keeps every other setting, and any other argument that runsc already has.
add_runtime() {
    local current='{}'
    if as_owner test -s "$config"; then current=$(as_owner cat "$config"); fi
    jq --slurp --arg path "$(command -v runsc)" --argjson wanted "$ARGUMENTS" '
        if map(type) == ["object"] then .[0] else error("expected one object") end
        | .runtimes.runsc |= . + {path: $path, runtimeArgs: ((.runtimeArgs // []) - $wanted + $wanted)}
    ' <<<"$current" >"$scratch/daemon.json" ||
        die "$config is not a valid engine configuration and was left alone; mend it, then run this again"

    as_owner mkdir -p "$(dirname "$config")"
    if as_owner test -e "$config"; then
        as_owner cp -p --backup=numbered "$config" "$config.before-runsc"
        # The new file takes the old one's owner and mode.
        as_owner cp -p "$config" "$config.new"
    fi
    as_owner cp "$scratch/daemon.json" "$config.new"
    as_owner sync "$config.new"
    as_owner mv "$config.new" "$config"
}

main "$@"
