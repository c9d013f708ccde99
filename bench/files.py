"""`mtierctl push` and `pull`, beside `cp`."""

from __future__ import annotations

import filecmp
import functools
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import mtier
from bench import far
from bench.measure import BUILD, GIB, Effort, Result, Timings, size_text


def _seconds(directory: Path, *commands: list[str | Path]) -> float:
    (directory / "copy").unlink(missing_ok=True)
    os.sync()
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start


def push_and_pull(effort: Effort) -> Iterator[Result]:
    size, ctl = effort.size(GIB), BUILD / "bin/mtierctl"
    with far.drive() as directory, mtier.local_daemon(f"kind=host,size={3 * size},reserve=0"):
        (directory / "big").write_bytes(os.urandom(size))
        run = functools.partial(_seconds, directory)
        turns = [
            {
                "cp": run(["cp", "big", "copy"]),
                "cp and sync": run(["cp", "big", "copy"], ["sync", "copy"]),
                "push": run([ctl, "push", "--replace", "big", "share"]),
                "pull": run([ctl, "pull", "share", "copy"]),
            }
            for _ in range(effort.count(5))
        ]
        if not filecmp.cmp(directory / "big", directory / "copy", shallow=False):
            raise AssertionError("push and pull changed the file")
    timings = Timings({name: [turn[name] for turn in turns] for name in turns[0]})
    for verb, baseline in (("push", "cp"), ("pull", "cp and sync")):
        ratio, detail = timings.ratio(verb, baseline), timings.compare(verb, baseline)
        yield Result(f"mtierctl {verb}, {size_text(size)}", ratio, f"x {baseline}", detail)
