#!/usr/bin/env python3
"""Copies a large tree into a sandbox, changes 1% of it and diffs it, beside `tar | tar`.

It starts a demo deployment of its own with the `bulkhead` on PATH, and purges it afterwards.
Exits 1 if copying in and diffing take more than three times as long as `tar | tar`.
"""

import argparse
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

TARGET = 3
POLICY = """
group = "bench"
image = "bulkhead-test-busybox"
workspace = "disk"
[limits]
disk = "20GiB"
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runtime", default="runsc")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="bulkhead-bench-") as scratch:
        os.chdir(scratch)
        os.environ["BULKHEAD_HOME"] = f"{scratch}/home"
        make_tree(options.files, options.megabytes * 10**6 // options.files)
        try:
            run("bulkhead", "up", "--demo", "--port", free_port())
            Path("policy.toml").write_text(POLICY)
            change = run("bulkhead", "--json", "change", "submit", "--file", "policy.toml")
            run("bulkhead", "change", "approve", json.loads(change)["id"])
            rounds = [one_round(options) for _ in range(options.rounds)]
            gateway = gateway_peak_mib()
        finally:
            run("bulkhead", "down", "--purge")

    tar, copy, diff, memory = zip(*rounds)
    ratio = statistics.median((c + d) / t for t, c, d in zip(tar, copy, diff))
    print(f"{options.files} files, {options.megabytes} MB, {options.runtime}")
    for name, seconds in [("tar | tar", tar), ("run -C", copy), ("diff", diff)]:
        each = ", ".join(f"{one:.2f}" for one in seconds)
        print(f"{name:<12} {statistics.median(seconds):6.2f} s  ({each})")
    print(f"{'ratio':<12} {ratio:6.2f}    (target: at most {TARGET})")
    print(f"{'peak memory':<12} CLI {max(memory):.0f} MiB, gateway {gateway:.0f} MiB")
    raise SystemExit(ratio > TARGET)


def make_tree(files, size):
    """Text, so that the changed files are really diffed. Each folder holds a hundred files."""
    noise = random.Random(0)
    for number in range(files):
        path = Path(f"tree/{number // 100}/{number % 100}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(noise.randbytes(size * 32 // 65).hex("\n", 32) + "\n")


def one_round(options):
    os.mkdir("copy")
    tar, _ = timed("sh", "-c", "tar -cC tree . | tar -xC copy")
    shutil.rmtree("copy")

    flags = ["--group", "bench", "--runtime", options.runtime, "--detach"]
    copy, copy_memory = timed("bulkhead", "run", *flags, "-C", "tree", "--", "sleep", "3600")
    session = Path("output").read_text().strip()
    edit = "for folder in *; do echo changed >> $folder/0.txt; done"
    run("bulkhead", "exec", session, "--", "sh", "-ec", edit)
    diff, diff_memory = timed("bulkhead", "diff", session)
    changed = Path("output").read_text().count("\n+changed\n")
    if changed != len(os.listdir("tree")):
        raise SystemExit(f"the diff has the wrong number of changes: {changed}")
    run("bulkhead", "session", "rm", session)
    return tar, copy, diff, max(copy_memory, diff_memory)


def timed(*command):
    """Seconds and peak MiB. Earlier writes are flushed first, so that no step pays for another."""
    os.sync()
    with open("output", "wb") as output:
        began = time.monotonic()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.monotonic() - began
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return seconds, usage.ru_maxrss / 1024


def gateway_peak_mib():
    project = Path("home/project").read_text().strip()
    labels = [f"project={project}", "service=gateway"]
    filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
    pid = run("docker", "inspect", "--format={{.State.Pid}}", run("docker", "ps", "-q", *filters))
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def run(*command):
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True).strip()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


if __name__ == "__main__":
    main()
