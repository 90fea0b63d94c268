#!/usr/bin/env bash
# Fuzzes the parsers that read a sandbox's bytes, all at once, for $1 seconds (600 by default).
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
cd "$root/egress-proxy/model/fuzz"

export PATH=$root/.tools/bin:$PATH
command -v cargo-fuzz >/dev/null || cargo install --locked --debug --root "$root/.tools" cargo-fuzz
# The parsers are safe Rust, so no sanitizer is needed, and so no nightly compiler.
cargo fuzz build --fuzz-dir . --features link --sanitizer none --codegen-units 16 --target-dir "$root/target/fuzz"

jobs=()
for target in $(cargo fuzz list --fuzz-dir .); do
  mkdir -p "corpus/$target" "artifacts/$target"
  "$root/target/fuzz/$(rustc --print host-tuple)/release/$target" -max_total_time="${1:-600}" \
    -artifact_prefix="artifacts/$target/" "corpus/$target" "seeds/$target" 2>"$root/target/fuzz/$target.log" &
  jobs+=("$target:$!")
done

status=0
for job in "${jobs[@]}"; do
  wait "${job#*:}" || status=1
  echo "${job%:*}: $(tail -n 1 "$root/target/fuzz/${job%:*}.log")"
done
exit $status
