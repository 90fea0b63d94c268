#!/usr/bin/env bash
# Puts the pinned tools that the checks use in .tools/bin, and installs the system's own where
# they are missing.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

# conda-forge's PACKAGE=VERSION, and its program's name in .tools/bin. age 1.3 is the first that
# opens post-quantum files. Compose is renamed, so that it does not shadow the system's 1.29.
declare -A TOOLS=(
    [actionlint=1.7.12]=actionlint
    [age=1.3.1]=age
    [biome=2.4.10]=biome
    [buf=1.66.0]=buf
    [cargo-deny=0.19.0]=cargo-deny
    [docker-compose=5.5.1]=docker-compose-v2
    [grpcurl=1.9.3]=grpcurl
    [jq=1.8.2]=jq
    [mypy=2.3.0]=mypy
    [nodejs=24]=node
    [ruff=0.16.9]=ruff
    [shellcheck=0.11.0]=shellcheck
    [sqlite=3]=sqlite3
    [typescript=5.9.3]=tsc
)
MICROMAMBA_URL=https://micro.mamba.pm/api/micromamba/linux-64/2.9.0
MICROMAMBA_SHA256=8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd

DIRECTORY=$(realpath -m "$(dirname "$0")/../.tools")

main() {
    need chromium curl git openssl python3 strace ssh-agent:openssh-client ssh-keygen:openssh-client
    [[ -s /etc/ssl/certs/ca-certificates.crt ]] || ! have apt-get || apt_install ca-certificates
    mkdir -p "$CACHE" "$DIRECTORY/bin"
    exec 9>"$CACHE/tools.lock"
    flock 9
    pinned_tools
    old_compose
}

pinned_tools() {
    local packages package name prefix
    mapfile -t packages < <(printf '%s\n' "${!TOOLS[@]}" | LC_ALL=C sort)
    prefix=$CACHE/tools-$(sha256sum <<<"${packages[*]}" | cut -c 1-16)
    if [[ ! -e $prefix/complete ]]; then
        say "installing ${packages[*]}"
        local micromamba=micromamba
        have micromamba || fetch_micromamba
        rm -rf "$prefix"
        "$micromamba" create --quiet --yes --root-prefix "$CACHE/mamba" --prefix "$prefix" \
            --override-channels --channel conda-forge "${packages[@]}" >&2
        touch "$prefix/complete"
    fi
    for package in "${packages[@]}"; do
        name=${TOOLS[$package]}
        [[ -x $prefix/bin/${name%-v2} ]] || die "$prefix lacks ${name%-v2}; delete it, then run this again"
        ln -sfn "$prefix/bin/${name%-v2}" "$DIRECTORY/bin/$name"
    done
    ln -sfn "$prefix/bin/age-keygen" "$DIRECTORY/bin/age-keygen"
    # conda-forge's launcher for tsc works only in an activated environment.
    rm "$DIRECTORY/bin/tsc"
    printf '#!/usr/bin/env bash\nexec %q %q "$@"\n' "$prefix/bin/node" \
        "$prefix/lib/node_modules/typescript/bin/tsc" >"$DIRECTORY/bin/tsc"
    chmod +x "$DIRECTORY/bin/tsc"
    example_environment "$prefix"
}

# Links .tools/venv to the Python example's packages, on the interpreter that came with mypy.
example_environment() {
    local prefix=$1 requirements=$DIRECTORY/../examples/python/requirements.txt venv
    venv=$prefix/venv-$(sha256sum <"$requirements" | cut -c 1-16)
    if [[ ! -e $venv/complete ]]; then
        say "installing the Python example's packages"
        "$prefix/bin/python3" -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: \
            --requirement "$requirements" >&2
        touch "$venv/complete"
    fi
    ln -sfn "$venv" "$DIRECTORY/venv"
}

# Sets `micromamba`.
fetch_micromamba() {
    local archive=$CACHE/micromamba-$MICROMAMBA_SHA256.tar.bz2
    [[ $(uname -sm) == "Linux x86_64" ]] || die "install micromamba (https://mamba.readthedocs.io), then run this again"
    need bzip2
    [[ -e $archive ]] || curl --fail --silent --show-error --location --output "$archive" "$MICROMAMBA_URL" ||
        die "cannot download micromamba; install it (https://mamba.readthedocs.io), then run this again"
    if ! sha256sum --check --status <<<"$MICROMAMBA_SHA256  $archive"; then
        rm "$archive"
        die "the download of micromamba has the wrong checksum; run this again"
    fi
    tar -C "$DIRECTORY" -xjf "$archive" bin/micromamba
    micromamba=$DIRECTORY/bin/micromamba
}

# Only older releases package Compose 1.29. Its package needs no particular engine.
old_compose() {
    [[ $(docker-compose version --short 2>/dev/null) != 1.29.* ]] || return 0
    if have apt-get && ! have docker-compose; then
        apt_update
        if [[ $(apt-cache policy docker-compose) == *"Candidate: 1.29."* ]]; then
            apt_install docker-compose
            return
        fi
    fi
    die "the tests also run Compose 1.29; put it on PATH as docker-compose (PyPI has docker-compose 1.29.2)"
}

main "$@"
