#!/usr/bin/env bash
# Packs the binaries in the folder $1 into a tarball in the folder $2, and prints its path.
set -euo pipefail
bin=$(realpath "${1:?name the folder of binaries}")
out=$(realpath -m "${2:?name the folder for the tarball}")
cd "$(dirname "$0")/.."

version=$("$bin/bulkhead" --version)
name=bulkhead-${version##* }-$(uname -m)-linux
mapfile -t services <compose/binaries.txt

mkdir -p "$out"
tar --create --transform "s,^,$name/," --sort name --owner 0 --group 0 --numeric-owner --mode u=rwX,go=rX \
  LICENSE README.md docs scripts/gvisor.sh scripts/lib.sh --directory "$bin" bulkhead "${services[@]}" |
  gzip --no-name "-${GZIP_LEVEL:-9}" >"$out/$name.tar.gz"
(cd "$out" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
