#!/bin/sh
# Fills the current folder with what the stand-in servers offer: a git repository, a Python
# package in a simple index, and a crate in a sparse registry at the URL given.
set -eu
registry=$1
export GIT_CONFIG_GLOBAL=/dev/null

# With this many branches to ask for, git compresses its request.
git init --quiet --bare --initial-branch=main git/app.git
git -C git/app.git config http.receivepack true
for branch in main $(seq 40); do
    printf 'commit refs/heads/%s\ncommitter T <t@site.test> 0 +0000\ndata 0\n' "$branch"
    printf 'M 644 inline README\ndata <<END\non %s\nEND\n\n' "$branch"
done | git -C git/app.git fast-import --quiet

wheel=greeting-1.0-py3-none-any.whl
info=greeting-1.0.dist-info
mkdir -p files/simple/greeting "$info"
echo 'WORD = "hello"' >greeting.py
printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n' >"$info/METADATA"
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >"$info/WHEEL"
: >"$info/RECORD"
python3 -m zipfile --create "files/simple/greeting/$wheel" greeting.py "$info"
echo "<!DOCTYPE html><a href=\"$wheel\">$wheel</a>" >files/simple/greeting/index.html

mkdir -p files/crates/gr/ee greeting-1.0.0/src
printf '[package]\nname = "greeting"\nversion = "1.0.0"\n' >greeting-1.0.0/Cargo.toml
echo 'pub const WORD: &str = "hello";' >greeting-1.0.0/src/lib.rs
tar -czf files/crates/greeting.crate greeting-1.0.0
sum=$(sha256sum <files/crates/greeting.crate | cut -d ' ' -f 1)
echo "{\"dl\": \"$registry/{crate}.crate\"}" >files/crates/config.json
echo "{\"name\": \"greeting\", \"vers\": \"1.0.0\", \"deps\": [], \"features\": {}, \"cksum\": \"$sum\"}" \
    >files/crates/gr/ee/greeting
