#!/usr/bin/env bash
# Builds the images that the tests run in, without a container registry.
#
#   scripts/test-images.sh [busybox] [debian]     (default: both)
#
# An image is rebuilt only when this file changes.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

PACKAGES=python3,python3-pip,python3-venv,git,curl,ca-certificates
CLIENTS=(anthropic==2.25.0 openai==3.76.1)
SYSTEM_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
LABEL=bulkhead.test-image
DIGEST=$(sha256sum <"$0" | cut -c 1-16)

main() {
    (($#)) || set -- busybox debian
    local name
    for name; do
        case ${name#bulkhead-test-} in
        busybox) (ensure busybox "$SYSTEM_PATH") ;;
        debian) (ensure debian "/opt/venv/bin:/opt/rust/bin:$SYSTEM_PATH") ;;
        *) die "there is no test image '$name'; choose busybox or debian" ;;
        esac
    done
}

ensure() {
    local name=$1 path=$2
    local image=bulkhead-test-$name tarball=$CACHE/images/$name-$DIGEST.tar
    mkdir -p "$CACHE/images"
    exec 9>"$CACHE/images/$name.lock"
    flock 9
    [[ $(docker image inspect --format "{{index .Config.Labels \"$LABEL\"}}" "$image" 2>/dev/null) != "$DIGEST" ]] ||
        return 0

    if [[ ! -f $tarball ]]; then
        say "building $image"
        # Not in /tmp, which may forbid the programs and devices that debootstrap needs.
        scratch=$(mktemp -d "$CACHE/images/build.XXXXXX")
        trap 'rm -rf --one-file-system "$scratch" 2>/dev/null || as_root rm -rf --one-file-system "$scratch"' EXIT
        (umask 022 && "build_$name" "$scratch/root" "$scratch/root.tar")
        rm -f "$CACHE/images/$name"-*.tar
        mv "$scratch/root.tar" "$tarball"
    fi
    docker import --change "ENV PATH=$path" --change 'CMD ["sh"]' --change "LABEL $LABEL=$DIGEST" \
        "$tarball" "$image" >/dev/null
    say "$image is ready"
}

build_busybox() {
    local root=$1 tarball=$2 applet
    apt_download busybox-static "$scratch"
    dpkg-deb --extract "$scratch/busybox-static.deb" "$scratch/package"
    install -D "$(find "$scratch/package" -type f -path '*/bin/busybox')" "$root/bin/busybox"
    for applet in $("$root/bin/busybox" --list); do
        [[ $applet == busybox ]] || ln -s busybox "$root/bin/$applet"
    done
    mkdir -p "$root/etc" "$root/usr/bin"
    ln -s /bin/busybox "$root/usr/bin/env"
    mkdir -m 1777 "$root/tmp"
    tar -C "$root" --owner=0 --group=0 --numeric-owner -cf "$tarball" .
}

build_debian() {
    local root=$1 tarball=$2
    bootstrap "$root"
    add_clients "$root"
    add_cargo "$root"
    # Leave nothing that tells of this machine or its mirrors.
    as_root find "$root"/{tmp,var/log,var/cache/apt,var/lib/apt/lists,etc/apt/sources.list.d} -mindepth 1 -delete
    as_root truncate --size=0 "$root"/etc/{apt/sources.list,hostname,hosts,resolv.conf}
    as_root tar -C "$root" --numeric-owner --exclude='./dev/*' --exclude='./proc/*' --exclude='./sys/*' \
        -cf - . >"$tarball"
}

# Installs this machine's own release, from its own mirror.
bootstrap() {
    local root=$1 suite mirror proxy=${http_proxy:-} components=main
    have apt-get || die "this image is built with apt and debootstrap; run this on Debian or Ubuntu"
    need debootstrap
    apt_update
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    # shellcheck disable=SC2016 # apt expands the fields.
    mirror=$(apt-get indextargets --format '$(ORIGIN) $(REPO_URI)' "Release: $suite" |
        sed -nE 's/^(Debian|Ubuntu) //p' | sed -n 1p)
    # debootstrap cannot follow a list of mirrors, so it gets the first.
    [[ $mirror != mirror+file:* ]] || mirror=$(awk '/^http/ { print $1; exit }' "$(realpath -m "${mirror#mirror+file:}")")
    [[ -n $mirror ]] || die "apt has no Debian or Ubuntu source for '$suite'"
    ! grep -qx ID=ubuntu /etc/os-release || components=main,universe
    eval "$(apt-config shell proxy Acquire::http::Proxy)"
    as_root env ${proxy:+"http_proxy=$proxy"} debootstrap --variant=minbase --components="$components" \
        --include="$PACKAGES" "$suite" "$root" "$mirror" >"$scratch/log" || die "$(tail -n 5 "$scratch/log")"
}

# pip borrows this machine's network settings, through files that are emptied afterwards.
add_clients() {
    local root=$1 settings
    mapfile -t settings < <(env | grep -iE '^(https?_proxy|no_proxy|pip_index_url)=')
    as_root cp --remove-destination /etc/hosts /etc/resolv.conf "$root/etc/"
    as_root cp "${PIP_CERT:-${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}}" "$root/tmp/ca.pem"
    as_root chroot "$root" /usr/bin/python3 -m venv /opt/venv
    as_root chroot "$root" /usr/bin/env -i "${settings[@]}" /opt/venv/bin/pip install --quiet \
        --no-cache-dir --disable-pip-version-check --cert /tmp/ca.pem "${CLIENTS[@]}"
}

# Enough of this machine's toolchain for `cargo fetch`, which asks rustc about the target.
add_cargo() {
    local root=$1 sysroot
    sysroot=$(rustc --print sysroot)
    compgen -G "$sysroot/lib/librustc_driver-*" >/dev/null || die "this needs a Rust installed by rustup"
    as_root install -D -t "$root/opt/rust/bin" "$sysroot"/bin/{cargo,rustc}
    as_root install -D -t "$root/opt/rust/lib" "$sysroot"/lib/*.so*
}

main "$@"
