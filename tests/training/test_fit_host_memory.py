"""On a CPU, `fit` keeps within a cgroup's limit, and leaves room for a Slurm step's other tasks."""

import functools

import pytest

from mtier import MTierOutOfMemoryError
from mtier.training.fitting import _host_memory, _meter
from mtier.training.fitting.fitted import _budget
from tests.harness import GIB

MACHINE = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {32 << 20} kB\n"}
V1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/job/task\n0::/\n",
    "sys/fs/cgroup/memory/job/task/memory.limit_in_bytes": 1 << 62,
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 16 * GIB,
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/job/memory.stat": f"active_file 0\ntotal_active_file {GIB}\n",
}
V2 = {
    "proc/self/cgroup": "0::/job/task\n",
    "sys/fs/cgroup/job/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.high": 16 * GIB,
    "sys/fs/cgroup/job/memory.current": 3 * GIB,
    "sys/fs/cgroup/job/memory.stat": f"inactive_file {GIB}\n",
}


def made_up(root, files):
    for name, text in {**MACHINE, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(("files", "total", "free"), [({}, 64, 32), (V1, 16, 14), (V2, 16, 14)])
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, files, total, free):
    assert _host_memory.total_and_free(made_up(tmp_path, files)) == (total * GIB, free * GIB)


def test_tasks_divide_what_is_free_unless_they_name_a_size(tmp_path, monkeypatch):
    read = functools.partial(_host_memory.total_and_free, made_up(tmp_path, V2))
    monkeypatch.setattr(_host_memory, "total_and_free", read)
    monkeypatch.setattr(_host_memory, "anonymous", lambda: GIB)
    monkeypatch.setenv("SLURM_GTIDS", "0,1,2,3")
    meter = _meter.CpuMeter()
    assert _budget(None, meter) == _budget("90%", meter) == (15 * GIB // 4 - GIB) * 15 // 16
    assert _budget("8GiB", meter) == 8 * GIB


def test_a_task_that_has_used_up_its_part_is_told_so(tmp_path, monkeypatch):
    read = functools.partial(_host_memory.total_and_free, made_up(tmp_path, V2))
    monkeypatch.setattr(_host_memory, "total_and_free", read)
    monkeypatch.setattr(_host_memory, "anonymous", lambda: 4 * GIB)
    monkeypatch.setenv("SLURM_GTIDS", "0,1,2,3")
    meter = _meter.CpuMeter()
    with pytest.raises(MTierOutOfMemoryError, match=r"Slurm.*--mem"):
        _budget(None, meter)
    assert _budget("1GiB", meter) == GIB
