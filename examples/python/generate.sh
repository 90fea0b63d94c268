#!/usr/bin/env bash
# Generates the package bulkhead.gateway.v1, in DIRECTORY or beside the example. Run it with the
# packages of requirements.txt on PATH.
#
#   examples/python/generate.sh [DIRECTORY]
set -euo pipefail

here=$(dirname "$0")
python -m grpc_tools.protoc --proto_path="$here/../../proto" \
    --{python,grpc_python}_out="${1:-$here}" --{mypy,mypy_grpc}_out="quiet:${1:-$here}" \
    "$here"/../../proto/bulkhead/gateway/v1/*.proto
