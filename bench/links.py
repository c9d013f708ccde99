"""What a drive and a link can do, by the tools that people trust. Each gives seconds for `size`."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

LOOPBACK = "127.0.0.1"
_PATIENCE = 300


def _output(
    command: list[str], env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    return subprocess.check_output(command, text=True, env=env, cwd=cwd, timeout=_PATIENCE)


def fio(directory: Path, size: int, verb: str, block: int, depth: int) -> float:
    """`verb` is "read" or "write". Write first: a block that was never written reads too fast."""
    job = ["--name=bench", "--filename=fio", f"--size={size}", f"--rw={verb}", f"--bs={block}"]
    how = ["--direct=1", "--ioengine=libaio", f"--iodepth={depth}", "--output-format=json"]
    printed = _output(["fio", *job, *how], cwd=directory)
    return size / float(json.loads(printed[printed.index("{") :])["jobs"][0][verb]["bw_bytes"])


@contextlib.contextmanager
def _server(command: list[str], ready: str, env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Runs it on a free port, which it yields."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = str(probe.getsockname()[1])
    command = ["stdbuf", "-oL", *command, "-p", port]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            if not any(ready in line for line in server.stdout or ()):
                raise RuntimeError(f"{command[2]} did not start")
            yield port
        finally:
            server.kill()


def iperf3(size: int, repeats: int) -> float:
    """One TCP stream on loopback."""
    with _server(["iperf3", "--server", "--bind", LOOPBACK], "listening") as port:
        printed = _output(["iperf3", "-c", LOOPBACK, "-p", port, "-n", str(size * repeats), "-J"])
    return 8 * size / float(json.loads(printed)["end"]["sum_received"]["bits_per_second"])


def ucx_tag_bw(size: int, message: int, repeats: int) -> float:
    """On UCX's TCP transport, on loopback."""
    env = {**os.environ, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    test = ["-t", "tag_bw", "-s", str(message), "-n", str(size * repeats // message), "-w", "1"]
    with _server(["ucx_perftest"], "Waiting for connection", env) as port:
        printed = _output(["ucx_perftest", LOOPBACK, "-p", port, *test, "-f", "-v"], env)
    titles, figures = (line.split(",") for line in printed.strip().splitlines()[-2:])
    return size / (float(figures[titles.index("overall_bw")]) * 2**20)
