"""A directory on a real drive, and an agent on loopback, for the disk and dpu benchmarks."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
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
def _agent(directory: Path, disk_bytes: int) -> Iterator[str]:
    """Yields the keys that lead to it."""
    token = directory / "token"
    token.write_text(secrets.token_hex())
    command = [
        str(BUILD / "bin" / "mtierd"),
        *("--config", os.devnull, "--socket", str(directory / "agent.sock")),
        *("--agent", f"listen={LOOPBACK}:0,token_file={token}"),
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
            yield f"address={address[1]},token_file={token}"
        finally:
            agent.terminate()


def _banks(agent: str, directory: Path, disk_bytes: int) -> list[str]:
    return [
        f"name=disk,kind=disk,size={disk_bytes},path={directory / 'node'}",
        f"name=tcp,kind=dpu,{agent},remote_bank=ram,transport=tcp",
        f"name=ucx,kind=dpu,{agent},remote_bank=ram,transport=ucx",
        f"name=far-disk,kind=dpu,{agent},remote_bank=ssd,transport=tcp",
    ]


@contextlib.contextmanager
def daemon(directory: Path, disk_bytes: int) -> Iterator[None]:
    with (
        _agent(directory, disk_bytes) as keys,
        mtier.local_daemon(_banks(keys, directory, disk_bytes)),
    ):
        until(lambda: all(bank.state == "ready" for bank in mtier.banks()), "the agent", 0.05)
        yield
