"""The host memory that this process may use. Past a cgroup's limit it would be killed."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: its directory, its limits, its usage, and its statistics' prefix.
_V1 = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"
_V2 = "sys/fs/cgroup", ["memory.max", "memory.high"], "memory.current", ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _figures(path: Path) -> dict[str, int]:
    return {name: int(size) for name, size, *_ in map(str.split, _read(path).splitlines())}


def _bounds(root: Path) -> Iterator[tuple[int, int]]:
    machine = _figures(root / "proc/meminfo")
    yield machine["MemTotal:"] << 10, machine["MemAvailable:"] << 10
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in ("", "memory"):
            continue
        mount, limits, usage, prefix = _V1 if controller else _V2
        own = Path(path.lstrip("/"))
        # In a container only the upper parts of the path may exist.
        for cgroup in (root / mount / each for each in (own, *own.parents)):
            for limit in filter(str.isdigit, (_read(cgroup / name) for name in limits)):
                stat = _figures(cgroup / "memory.stat")
                cache = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
                yield int(limit), max(int(limit) + cache - int(_read(cgroup / usage) or 0), 0)


def total_and_free(root: Path = Path("/")) -> tuple[int, int]:
    """The least of each, among the machine and the cgroups. `root` holds proc/ and sys/."""
    totals, free = zip(*_bounds(root))
    return min(totals), min(free)


def anonymous() -> int:
    """The bytes that this process has resident, less the files that others may map too."""
    _, resident, shared, *_ = map(int, _read(Path("/proc/self/statm")).split())
    return (resident - shared) * mmap.PAGESIZE


def tasks_on_node() -> int:
    """How many tasks of a Slurm step share that memory. 1 outside a job."""
    return 1 + os.environ.get("SLURM_GTIDS", "").count(",")
