#!/usr/bin/env bash
# Prints what defines the stored formats: each migration's hash, and each format's number.
set -euo pipefail
cd "$(dirname "$0")/../.."

git ls-files --cached --others --exclude-standard '*/migrations/*.sql' | LC_ALL=C sort | xargs sha256sum
git grep -E '^ *(pub )?const (VERSION|FORMAT|FILES): ' -- egress-proxy/src/journal keyvault/src services/{grants,seal}/src
