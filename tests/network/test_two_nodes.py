"""Two nodes use one agent, each from a network namespace of its own."""

import os
import time

import pytest

from tests.ctl.support import output
from tests.end_to_end.support import listing
from tests.harness import MIB


def test_both_nodes_use_ram_and_disk_at_once(start_cluster, transport):
    agent, *nodes = start_cluster()
    for first, node in zip((0, 1000), nodes):
        node.worker.send(f"""
            for seed in range({first}, {first} + 500, 100):
                ram = store(4, 2 * MIB + 8, seed, bank_id="ram", non_blocking=True)
                ssd = store(4, 2 * MIB + 8, seed + 50, bank_id="ssd", non_blocking=True)
                assert whole(ram, seed) and whole(ssd, seed + 50)
            "libmtier_ucx" in open("/proc/self/maps").read()
        """)
    for node in nodes:
        assert node.worker.receive() == (transport == "ucx")
        assert node.host.traffic() > 160 * MIB
    assert all(bank["leased_bytes"] > 16 * MIB for bank in listing(agent, "banks"))


@pytest.mark.parametrize("bank", ["ram", "ssd"])
def test_file_pushed_on_one_node_is_attached_and_pulled_on_the_other(start_cluster, tmp_path, bank):
    _, one, two = start_cluster()
    source, target = tmp_path / "source", tmp_path / "target"
    data = os.urandom(5 * MIB + 1)
    source.write_bytes(data)
    push = ("push", source, "weights", "--bank", bank, "--socket", one.daemon.socket)
    output(*push, prefix=one.host.prefix)
    one.daemon.stop()
    assert two.worker.run('mtier.attach("weights")["data"].numpy().tobytes()') == data
    output("pull", "weights", target, "--socket", two.daemon.socket, prefix=two.host.prefix)
    assert target.read_bytes() == data


def test_delay_changes_only_the_speed(start_cluster):
    _, far, _ = start_cluster()
    delay = 0.02
    far.host.delay(delay)
    assert far.worker.run("""
        ram = store(3, 3 * MIB, bank_id="ram", non_blocking=True)
        ssd = store(20, 4104, 50, bank_id="ssd", non_blocking=True)
        whole(ram) and whole(ssd, 50)
    """)
    began = time.monotonic()
    assert far.worker.run("whole(ssd[:1], 50)")
    assert time.monotonic() - began >= 2 * delay, "the data went round the delay"
