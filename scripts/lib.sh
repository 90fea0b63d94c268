# Shared by the set-up scripts, which source it.
# shellcheck shell=bash

# shellcheck disable=SC2034 # The scripts that source this file use it.
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead
# An ordinary user's PATH on Debian lacks the system's own programs.
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

have() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        have sudo || die "'$1' needs root and there is no sudo; run this script as root"
        sudo "$@"
    fi
}

# Refreshes the package lists, once in a run. One broken source need not stop the others.
apt_update() {
    [[ -z ${APT_UPDATED:-} ]] || return 0
    as_root apt-get update -qq >&2 || say "some package lists could not be refreshed"
    APT_UPDATED=1
}

apt_install() {
    have apt-get || die "install these with your system's package manager, then run this again: $*"
    say "installing $*"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
        apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

# Installs each COMMAND[:PACKAGE] that is missing.
need() {
    local wanted missing=()
    for wanted; do
        have "${wanted%%:*}" || missing+=("${wanted##*:}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# Fetches PACKAGE into DIRECTORY as PACKAGE.deb, without installing it.
apt_download() {
    local package=$1 directory=$2
    have apt-get || die "this needs apt to fetch $package; run it on Debian or Ubuntu"
    apt_update
    (cd "$directory" && apt-get download -qq "$package" >&2 && mv "$package"_*.deb "$package.deb")
}
