"""A directory on a real drive, and agents on loopback, for the disk and dpu benchmarks."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import mtier
from bench.links import LOOPBACK
from bench.measure import BUILD, until


@contextlib.contextmanager
def drive() -> Iterator[Path]:
    """Under MTIER_BENCH_DIR, or else the build directory, since /tmp may be in memory."""
    parent = os.environ.get("MTIER_BENCH_DIR") or BUILD
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as directory:
        yield Path(directory).resolve()


@contextlib.contextmanager
def _agent(directory: Path, disk_bytes: int, encrypt: bool) -> Iterator[tuple[str, int]]:
    """Yields the keys that lead to it, and its pid."""
    directory.mkdir()
    token = directory / "token"
    token.touch(0o600)
    token.write_text(secrets.token_hex())
    keys = f"token_file={token},encrypt={encrypt}"
    command = [
        str(BUILD / "bin" / "mtierd"),
        *("--config", os.devnull, "--socket", str(directory / "agent.sock")),
        *("--agent", f"listen={LOOPBACK}:0,{keys}"),
        *("--bank", "name=ram,kind=host,size=2GiB,reserve=0"),
        *("--bank", f"name=ssd,kind=disk,size={disk_bytes},path={directory / 'agent'}"),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as agent:
        try:
            said = ""
            while not (address := re.search(r"agent listening on (\S+:\d+)", said)):
                if agent.stderr is None or not (line := agent.stderr.readline()):
                    raise RuntimeError(f"the agent did not start: {said}")
                said += line
            yield f"address={address[1]},{keys}", agent.pid
        finally:
            agent.terminate()


def _banks(clear: str, encrypted: str, directory: Path, disk_bytes: int) -> list[str]:
    return [
        f"name=disk,kind=disk,size={disk_bytes},path={directory / 'node'}",
        f"name=tcp,kind=dpu,{clear},remote_bank=ram,transport=tcp",
        f"name=ucx,kind=dpu,{clear},remote_bank=ram,transport=ucx",
        f"name=far-disk,kind=dpu,{clear},remote_bank=ssd,transport=tcp",
        f"name=tls,kind=dpu,{encrypted},remote_bank=ram",
        f"name=tls-disk,kind=dpu,{encrypted},remote_bank=ssd",
    ]


def _cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives


@contextlib.contextmanager
def daemon(directory: Path, disk_bytes: int) -> Iterator[Callable[[], float]]:
    """Yields a clock of the CPU time that this process and the agents use."""
    with (
        _agent(directory / "clear", disk_bytes, encrypt=False) as (clear, one),
        _agent(directory / "encrypted", disk_bytes, encrypt=True) as (encrypted, other),
        mtier.local_daemon(_banks(clear, encrypted, directory, disk_bytes)),
    ):
        until(lambda: all(bank.state == "ready" for bank in mtier.banks()), "the agent", 0.05)
        yield lambda: sum(map(_cpu_seconds, (os.getpid(), one, other)))
