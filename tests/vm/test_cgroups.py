"""Under a real memory limit a grant is made or refused, and never ends in a kill."""

import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.daemon.disks import HANDLES
from tests.harness import MIB
from tests.vm.memory import hog, kills, lease_all

LIMIT = 400 * MIB
BANK = "kind=host,size=100%"


@pytest.fixture(autouse=True)
def _nothing_is_killed():
    before = kills()
    yield
    assert kills() == before


@pytest.fixture
def job():
    """The cgroup with the limit. Its processes are in a cgroup below, as under Slurm."""
    root = Path("/sys/fs/cgroup")
    job = root / uuid.uuid4().hex
    (job / "step").mkdir(parents=True)
    for parent in (root, job):
        (parent / "cgroup.subtree_control").write_text("+memory")
    (job / "memory.max").write_text(str(LIMIT))
    return job


@pytest.fixture
def inside(job):
    return ["sh", "-c", f'echo $$ >{job}/step/cgroup.procs && exec "$@"', "sh"]


def test_a_percentage_is_of_the_limit(start_daemon, connect, inside):
    client = connect(start_daemon("kind=host,size=50%", prefix=inside))
    assert client.bank().capacity_bytes == LIMIT // 2


@pytest.mark.parametrize("huge_pages", ["auto", "off"])
def test_two_banks_fill_the_limit_and_no_more(start_daemon, connect, inside, huge_pages):
    banks = [f"name={name},{BANK},huge_pages={huge_pages}" for name in "ab"]
    daemon = start_daemon(*banks, prefix=inside)
    with ThreadPoolExecutor() as pool:
        ends = list(pool.map(lambda bank: lease_all(connect(daemon), 32 * MIB, bank), (0, 1)))
    assert 256 * MIB <= sum(granted for granted, _ in ends) < LIMIT
    assert all("cgroup limit" in refusal for _, refusal in ends)


@pytest.mark.parametrize("size", [32 * MIB, 128 * MIB])
def test_daemons_that_grant_at_once_share_one_limit(start_daemon, connect, inside, size):
    clients = [connect(start_daemon(f"{BANK},reserve=0", prefix=inside)) for _ in range(6)]
    with ThreadPoolExecutor(len(clients)) as pool:
        ends = list(pool.map(lambda client: lease_all(client, size), clients))
    assert sum(granted for granted, _ in ends) < LIMIT
    assert all("cgroup limit" in refusal for _, refusal in ends)


def test_the_job_keeps_its_own_memory_and_can_grow_by_half(start_daemon, connect, inside):
    with hog(150 * MIB, inside):
        granted, refusal = lease_all(connect(start_daemon(BANK, prefix=inside)), 16 * MIB)
        with hog(75 * MIB, inside):
            assert granted >= 64 * MIB
    assert "cgroup limit" in refusal


@pytest.mark.parametrize("flags", ["conv=fsync", "conv=notrunc"], ids=["clean", "dirty"])
def test_the_page_cache_gives_way(start_daemon, connect, inside, tmp_path, flags):
    client = connect(start_daemon(f"{BANK},reserve=0", prefix=inside))
    fill = ["dd", "if=/dev/zero", f"of={tmp_path / 'file'}", "bs=1M", "count=340", flags]
    subprocess.run([*inside, *fill], check=True)
    assert lease_all(client, 64 * MIB)[0] >= 256 * MIB
    (tmp_path / "file").unlink()


# This machine's root is an overlay on tmpfs, as a diskless node's is.
@pytest.mark.parametrize("parent", ["/dev/shm", "/var/cache"], ids=["tmpfs", "overlay"])
def test_a_disk_bank_in_ram_counts_as_memory(start_daemon, connect, inside, job, parent):
    disk = f"kind=disk,size=1GiB,path={parent}/{job.name}"
    client = connect(start_daemon(disk, prefix=inside))
    granted, refusal = lease_all(client, 64 * MIB, **HANDLES)
    assert 256 * MIB <= granted < LIMIT
    assert "cgroup limit" in refusal


@pytest.mark.parametrize("file", ["memory.max", "memory.high"])
def test_a_limit_that_is_lowered_later_is_kept(start_daemon, connect, inside, job, file):
    client = connect(start_daemon(f"{BANK},reserve=0", prefix=inside))
    (job / file).write_text(str(200 * MIB))
    assert 96 * MIB <= lease_all(client, 16 * MIB)[0] < 200 * MIB
