"""Runs in a sandbox: writes nonsense to its two sockets, crowds them, and tells the upstream."""

import contextlib
import random
import socket
import sys
import time

CONTROL = "/.bulkhead/control/control.sock"
EGRESS = "/.bulkhead/egress/egress.sock"
GREETING = b"bulkhead-guest/1\n"
# HTTP/2: empty settings, and the heads of the longest data and headers frames that there can be.
SETTINGS = b"\0\0\0\x04\0\0\0\0\0"
HUGE_DATA = b"\xff\xff\xff\0\0\0\0\0\x01"
HUGE_HEADERS = b"\xff\xff\xff\x01\0\0\0\0\x01"
# More than either service takes from one session at once.
CROWD = 150


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    connection.settimeout(30)
    return connection


def send(path: str, data: bytes) -> None:
    """Returns once the service has hung up. One that waits for more fails the script."""
    with connect(path) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        while connection.recv(1 << 16):
            pass


def main(host: str) -> None:
    noise, filler = random.Random(0).randbytes(1 << 20), b"a" * (16 << 20)
    request = f"GET http://{host}/open/nonsense HTTP/1.1\r\nHost: {host}\r\n".encode()
    send(CONTROL, noise)
    send(CONTROL, GREETING + noise)
    send(CONTROL, GREETING + SETTINGS + HUGE_DATA + filler)
    send(CONTROL, GREETING + SETTINGS + HUGE_HEADERS + filler)
    send(EGRESS, noise)
    send(EGRESS, request + b"Filler: " + filler)
    send(EGRESS, request + b"Content-Length: 99999999999999999999999\r\n\r\n" + filler)

    last_word = connect(EGRESS)
    silent = [connect(path) for path in (CONTROL, EGRESS) for _ in range(CROWD)]
    silent[0].sendall(GREETING)
    last_word.sendall(request.replace(b"nonsense", b"crowded") + b"\r\n")
    time.sleep(600)


main(sys.argv[1])
