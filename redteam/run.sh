#!/usr/bin/env bash
# Attacks a throwaway deployment from inside a sandbox. `--help` lists the flags.
# Exits 0 if every wall held, 1 on a breach, and 2 if it could not tell.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${BULKHEAD_BIN:-} ]]; then
  BULKHEAD_BIN=$root/bin
  [[ -x $BULKHEAD_BIN/bulkhead-redteam ]] || make -C "$root" build >&2 || exit 2
fi
exec "$BULKHEAD_BIN/bulkhead-redteam" "$@"
