"""Host banks on a machine with two NUMA nodes."""

import re
from pathlib import Path

import pytest

from tests.daemon.launchers import refusing
from tests.harness import GIB, MIB, until
from tests.vm.memory import hog, kills, lease_all


def pages_by_node(pid):
    """Of the segments that a process has mapped and touched."""
    pages = {}
    for line in Path(f"/proc/{pid}/numa_maps").read_text().splitlines():
        for node, count in re.findall(r" N(\d+)=(\d+)", line) if "memfd:mtier" in line else ():
            pages[int(node)] = pages.get(int(node), 0) + int(count)
    return pages


def bank(node, keys="size=256MiB"):
    return f"name=node{node},kind=host,numa_node={node},{keys}"


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("huge_pages", ["auto", "off"])
@pytest.mark.parametrize("mbind", ["allowed", "refused"])
def test_every_page_is_on_the_banks_node(start_daemon, connect, node, huge_pages, mbind):
    # On the other node's CPU, where the kernel would put the pages by itself.
    prefix = ["taskset", "--cpu-list", str(1 - node), *(refusing("mbind") * (mbind == "refused"))]
    spec = bank(node, f"size=256MiB,reserve=32MiB,huge_pages={huge_pages}")
    client = connect(start_daemon(spec, prefix=prefix))
    until(lambda: client.bank().reserve_bytes == 32 * MIB, "the reserve")
    with client.map(1, 16 * MIB) as reserved, client.map(2, 96 * MIB) as fresh:
        for segment in (reserved, fresh):
            segment[::4096] = bytes(len(segment) // 4096)
        assert pages_by_node("self") == {node: 112 * MIB // 4096}


def test_a_tensor_goes_to_the_bank_nearest_its_gpu(start_daemon, start_worker):
    daemon = start_daemon(bank(0), bank(1))
    for gpu, node in enumerate((1, 0)):
        worker = start_worker(daemon, FAKE_CUDA_DEVICES="2", FAKE_CUDA_NUMA="1,0")
        assert worker.run(f"""
            remote = mtier.offload(pattern(4 * MIB, 0).to("cuda:{gpu}"))
            torch.equal(remote.prefetch().cpu(), pattern(4 * MIB, 0))
        """)
        assert worker.run("remote.bank_id") == node
        assert set(pages_by_node(worker.pid)) == {node}


def test_a_full_node_refuses_and_nothing_is_killed(start_daemon, connect):
    before = kills()
    client = connect(start_daemon(bank(1, "size=100%,reserve=0")))
    with hog(2 * GIB, ["numactl", "--membind=1"]):
        granted, refusal = lease_all(client, 64 * MIB)
    assert 0 < granted < GIB
    assert "NUMA node 1" in refusal
    assert kills() == before
