#!/usr/bin/env bash
# Runs `cargo install --git` on a clone of HEAD, removes the sources, and uses what it installed.
# Arguments go to cargo, such as --debug and --target-dir.
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
chmod 755 "$scratch"
# Cargo names its copies after the URL's last part, and reuses a --target-dir only for the same URL.
clone=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/bulkhead-install-test
forget() { rm -rf "$clone" "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/bulkhead-install-test-*; }
trap 'forget; rm -rf "$scratch"' EXIT

forget
git clone --quiet . "$clone"
"${CARGO:-cargo}" install --locked --git "file://$clone" --root "$scratch" "$@" bulkhead
forget
ls -l "$scratch/bin"
tests/install/use.sh "$scratch/bin/bulkhead" | tee "$scratch/log"
grep -qx "the red team exited 0" "$scratch/log"
