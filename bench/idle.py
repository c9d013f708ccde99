"""What the daemon costs while nothing happens."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import mtier
from bench.measure import KIB, MIB, Effort, Result, await_reserve, field


def _wake_ups(process: Path) -> int:
    total = 0
    for task in process.glob("task/*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            total += field(task / "status", "voluntary_ctxt_switches")
    return total


def idle_daemon(effort: Effort) -> Iterator[Result]:
    reserve, seconds = effort.size(256 * MIB), 0.1 if effort.quick else 10
    with mtier.local_daemon(f"kind=host,size=1GiB,reserve={reserve}") as daemon:
        process = Path(f"/proc/{daemon.pid}")
        held = mtier.offload(torch.ones(MIB))
        await_reserve(reserve)
        time.sleep(seconds / 5)
        before = _wake_ups(process)
        time.sleep(seconds)
        rate = max(0, _wake_ups(process) - before) / seconds
        resident = field(process / "status", "VmRSS") * KIB / MIB
        held.free()
    yield Result("idle daemon, with a client", resident, "MiB resident", at_most=40)
    yield Result("idle daemon, with a client", rate, "wake-ups a second", at_most=0)
