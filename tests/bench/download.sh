#!/usr/bin/env bash
# Downloads 1 GB over HTTPS with curl in a sandbox, and shows the proxy's peak memory around it.
#
#   BULKHEAD_BIN=FOLDER tests/bench/download.sh [BYTES] [RUNTIME]     (default: 1000000000 runsc)
#
# It starts a demo deployment and a loopback server of its own, and removes both afterwards.
# Exits 1 if the download is not whole.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../../scripts/lib.sh"

BYTES=${1:-1000000000}
RUNTIME=${2:-runsc}
HOST=download.test
TIME_LIMIT=900

main() {
    [[ -x ${BULKHEAD_BIN:-}/bulkhead ]] || die "set BULKHEAD_BIN to the folder that holds the binaries"
    [[ $BYTES =~ ^[1-9][0-9]*$ ]] || die "'$BYTES' is not a number of bytes"
    PATH=$(realpath "$BULKHEAD_BIN"):$PATH
    scratch=$(mktemp -d -t bulkhead-bench-XXXXXX)
    export BULKHEAD_HOME=$scratch/home
    trap clean_up EXIT
    cd "$scratch"

    local port before result bytes seconds after
    make_certificates
    exec 3< <(serve)
    server=$!
    read -r -t 60 -u 3 port || die "the server did not start"
    deploy "$port"

    # One byte first, so that the cost of any first request is not laid to the download.
    download "$port" 1 >/dev/null
    before=$(proxy_peak_mib)
    result=$(download "$port" "$BYTES")
    after=$(proxy_peak_mib)
    read -r bytes seconds <<<"$result"

    printf '%-12s %s (%s)\n' bytes "$bytes" "$RUNTIME"
    printf '%-12s %s s\n' time "$seconds"
    printf '%-12s %s MiB before, %s MiB after\n' "proxy peak" "$before" "$after"
    [[ $bytes == "$BYTES" ]] || die "expected $BYTES bytes"
}

make_certificates() {
    local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1) log
    log=$({
        "${new[@]}" -subj '/CN=bench CA' -keyout ca.key -out ca.pem &&
            "${new[@]}" -subj "/CN=$HOST" -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
                -addext "subjectAltName=DNS:$HOST" -addext basicConstraints=CA:FALSE
    } 2>&1) || die "$log"
}

# Prints its port, then answers GET /N with N bytes.
serve() {
    exec python3 - <<'PYTHON'
import http.server
import os
import ssl

BLOCK = os.urandom(1 << 20)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        size = int(self.path[1:])
        self.send_response_only(200)
        self.send_header("Content-Length", size)
        self.end_headers()
        for sent in range(0, size, len(BLOCK)):
            self.wfile.write(BLOCK[: size - sent])


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
PYTHON
}

deploy() {
    local port=$1 config=$BULKHEAD_HOME/config/egress-proxy change
    mkdir -m 700 "$BULKHEAD_HOME"
    install -D -m 644 ca.pem "$config/ca/bench.pem"
    printf '[hosts]\n"%s" = "127.0.0.1"\n' "$HOST" >"$config/proxy.toml"
    cat >policy.toml <<POLICY
group = "bench"
image = "bulkhead-test-debian"
[[egress]]
host = "$HOST:$port"
addresses = ["127.0.0.1"]
POLICY
    bulkhead up --demo --port "$(free_port)" >/dev/null
    change=$(bulkhead --json change submit --file policy.toml |
        python3 -c 'import json, sys; print(json.load(sys.stdin)["id"])')
    bulkhead change approve "$change" </dev/null >/dev/null
}

# Prints the bytes and the seconds, as curl counted them.
download() {
    bulkhead run --group bench --runtime "$RUNTIME" --rm -- \
        curl --fail --silent --show-error --max-time "$TIME_LIMIT" --output /dev/null \
        --write-out '%{size_download} %{time_total}\n' "https://$HOST:$1/$2" </dev/null
}

proxy_peak_mib() {
    local label=label=com.docker.compose container pid
    container=$(docker ps --quiet --filter "$label.project=$(<"$BULKHEAD_HOME/project")" \
        --filter "$label.service=egress-proxy")
    pid=$(docker inspect --format '{{.State.Pid}}' "$container")
    awk '/^VmHWM:/ { printf "%.1f", $2 / 1024 }' "/proc/$pid/status"
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

clean_up() {
    [[ -z ${server:-} ]] || kill "$server" || true
    [[ ! -f $BULKHEAD_HOME/project ]] || bulkhead down --purge </dev/null >/dev/null
    rm -rf "$scratch"
}

main
