"""Starts a session, runs a command in it, reads the file that it wrote, and cleans up."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
from bulkhead.gateway.v1.file_pb2 import ReadFilesRequest
from bulkhead.gateway.v1.file_pb2_grpc import FileServiceStub
from bulkhead.gateway.v1.process_pb2 import Command
from bulkhead.gateway.v1.session_pb2 import CreateSessionRequest, DeleteSessionRequest, ExecRequest
from bulkhead.gateway.v1.session_pb2_grpc import SessionServiceStub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", help="a group whose image has a shell")
    parser.add_argument("--by", default="alice", help="a folder of operators/")
    args = parser.parse_args()

    home = Path(os.environ.get("BULKHEAD_HOME") or Path.home() / ".bulkhead")
    address = (home / "address").read_text().strip().removeprefix("http://")
    token = (home / "operators" / args.by / "token").read_text().strip()

    # The gateway is on loopback, and the token must not go to $http_proxy.
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        bulkhead = Bulkhead(channel, token)
        with bulkhead.session(args.group) as session:
            # All that comes out of a sandbox is untrusted, so it is printed with repr().
            print(bulkhead.run(session, "sh", "-c", "echo $((6 * 7)) >answer.txt; id -u"))
            print(repr(bulkhead.read(session, "answer.txt")))


@dataclass
class Result:
    code: int
    stdout: bytes
    stderr: bytes


class Bulkhead:
    def __init__(self, channel: grpc.Channel, token: str) -> None:
        self.sessions = SessionServiceStub(channel)
        self.files = FileServiceStub(channel)
        self.auth = (("authorization", f"Bearer {token}"),)

    @contextmanager
    def session(self, group: str) -> Iterator[str]:
        """Yields a new session's id, and deletes the session afterwards."""
        reply = self.sessions.CreateSession(CreateSessionRequest(group=group), metadata=self.auth)
        session = reply.session.id
        try:
            yield session
        finally:
            self.sessions.DeleteSession(DeleteSessionRequest(id=session), metadata=self.auth)

    def run(self, session: str, *argv: str) -> Result:
        """Runs a command with no input, and waits for its end."""
        start = ExecRequest.Start(session_id=session, command=Command(argv=argv))
        replies = self.sessions.Exec(iter([ExecRequest(start=start)]), metadata=self.auth)
        events = [reply.output for reply in replies]
        return Result(
            code=events[-1].exit.code,
            stdout=b"".join(event.stdout for event in events),
            stderr=b"".join(event.stderr for event in events),
        )

    def read(self, session: str, path: str) -> bytes:
        """Returns a file of the workspace."""
        request = ReadFilesRequest(session_id=session, path=path.encode())
        replies = self.files.ReadFiles(request, metadata=self.auth)
        return b"".join(part.data for reply in replies for part in reply.parts)


if __name__ == "__main__":
    try:
        main()
    except grpc.RpcError as error:
        sys.exit(f"error: {error.details()}")
