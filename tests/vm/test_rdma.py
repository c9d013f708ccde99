"""Clients reach an agent over Soft RoCE. The devices' own counters prove the path."""

import os
import time
from typing import NamedTuple

import pytest

import mtier
from tests.agent.support import RAM, Agent
from tests.ctl.support import ctl, output
from tests.end_to_end.support import leased, listing
from tests.harness import MIB, Daemon, run_python, until
from tests.vm.fabric import (
    AGENT,
    EVERYTHING,
    FULL_RDMA_PACKETS,
    NODE,
    PACKET_BYTES,
    RDMA,
    address,
    only_device,
)

# The clients' own time-out, and so also the agent's default grace period.
TIMEOUT = 30
CHUNK = 2 * MIB
KEEP_MOVING = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    held, done = store(2, 2 * MIB), threading.Event()

    def move():
        while not done.is_set():
            assert whole(store(2, 4 * MIB, 5, non_blocking=True), 5)

    moving = ThreadPoolExecutor(1).submit(move)
"""
STOP_MOVING = "done.set(); moving.result(); whole(held)"


def ucx_version():
    """From another process, since loading UCX changes one."""
    program = """if True:
        import ctypes
        parts = [ctypes.c_uint() for _ in range(3)]
        ctypes.CDLL("libucp.so.0").ucp_get_version(*map(ctypes.byref, parts))
        print(*(part.value for part in parts))
    """
    return tuple(map(int, run_python(program).stdout.split()))


def with_lock_limit(size):
    return ["setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={size}"]


class Cluster(NamedTuple):
    agent: Agent
    daemon: Daemon

    def path(self):
        bank = listing(self.daemon, "banks")[0]
        return bank["detail"].partition("in clear over ")[2], " ".join(bank["fallbacks"])

    def ctl(self, *arguments, **options):
        return ctl(*arguments, "--socket", self.daemon.socket, **options)


@pytest.fixture
def start_cluster(fabric, start_agent, start_node, disk):
    def start(transport="auto", grace=f"{TIMEOUT}s", **keys):
        agent = start_agent(RAM, disk, host=address(AGENT), grace=grace, **keys)
        banks = [agent.bank_spec(b, remote_bank=b, transport=transport) for b in ("ram", "ssd")]
        return Cluster(agent, start_node(*banks))

    return start


@pytest.fixture
def start_apart(start_cluster, start_worker):
    """A cluster and a worker whose RDMA packets pass the switch."""

    def start(*arguments, **keys):
        cluster = start_cluster(*arguments, env=only_device(AGENT), **keys)
        return cluster, start_worker(cluster.daemon, **only_device(NODE))

    return start


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(os.urandom(5 * MIB + 1))
    return path


@pytest.mark.parametrize(
    ("transport", "device"), [("auto", "cuda"), ("auto", "cpu"), ("ucx", "cpu")]
)
def test_tensors_travel_in_rdma_packets(fabric, start_cluster, start_worker, transport, device):
    cluster = start_cluster(transport)
    if transport == "auto":
        assert cluster.path() == ("UCX, which no client has tried yet", "")
    worker = start_worker(cluster.daemon)
    for bank in ("ram", "ssd"):
        before = fabric.packets()
        assert worker.run(f"""
            sent = [pattern(size, size) for size in (8, 70_000, 4 * MIB + 8)]
            remotes = [mtier.offload(one.to("{device}"), bank_id="{bank}") for one in sent]
            all(torch.equal(r.prefetch().cpu(), one) for r, one in zip(remotes, sent))
        """)
        assert fabric.packets() - before > 8 * MIB // PACKET_BYTES
    until(lambda: cluster.path() == ("UCX", ""), "the client's report")


@pytest.mark.parametrize("bank", ["ram", "ssd"])
def test_a_share_is_pushed_and_pulled(fabric, start_cluster, file, tmp_path, bank):
    cluster = start_cluster()
    for command in (["push", file, "file", "--bank", bank], ["pull", "file", tmp_path / "copy"]):
        before = fabric.packets()
        result = cluster.ctl(*command)
        assert (result.returncode, result.stderr) == (0, "")
        assert fabric.packets() - before > 5 * MIB // PACKET_BYTES
    assert (tmp_path / "copy").read_bytes() == file.read_bytes()
    assert "UCX:" not in cluster.agent.log()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_memory_is_registered_once(fabric, start_apart, device):
    _, worker = start_apart(queue_depth=1, chunk=CHUNK)
    worker.run(f"""
        def round_trips():
            for bank in ("ram", "ssd"):
                sent = pattern(8 * MIB, 1)
                back = mtier.offload(sent.to("{device}"), bank_id=bank).prefetch()
                assert torch.equal(back.cpu(), sent)

        round_trips()
    """)
    registrations, packets = fabric.registrations(), fabric.packets()
    worker.run("round_trips(); round_trips()")
    assert fabric.packets() - packets > 64 * MIB // PACKET_BYTES
    # Before 1.14, UCX registers the memory that receives a request's data, whatever it is told.
    requests = 64 * MIB // CHUNK if ucx_version() < (1, 14) else 0
    assert fabric.registrations() - registrations == requests


def test_a_short_cut_in_the_middle_of_transfers_loses_nothing(fabric, start_apart):
    cluster, worker = start_apart(grace="40s")
    worker.run(KEEP_MOVING)
    fabric.await_packets(1000)
    with fabric.dropping(EVERYTHING):
        until(lambda: fabric.queue_pairs(worker.pid) == 0, "the connections to be given up")
    fabric.await_packets(5000)
    assert worker.run(STOP_MOVING)
    assert cluster.path() == ("UCX", "")


def test_a_long_cut_ends_in_an_error_and_frees_the_space(fabric, start_apart):
    cluster, worker = start_apart(grace="12s")
    worker.run(KEEP_MOVING)
    fabric.await_packets(1000)
    with fabric.dropping(EVERYTHING):
        with pytest.raises(mtier.MTierServiceUnavailableError, match="out of reach"):
            worker.run("done.set(); whole(held)")
        until(lambda: leased(cluster.agent) == 0, "the agent to free the space")
        until(lambda: fabric.queue_pairs(cluster.agent.pid) == 0, "its connections to end")


def test_auto_goes_on_over_tcp_when_rdma_alone_is_cut(fabric, start_apart):
    cluster, worker = start_apart(grace="12s")
    worker.run(KEEP_MOVING)
    fabric.await_packets(1000)
    with fabric.dropping(RDMA):
        assert worker.run("whole(held)")
        assert worker.run(STOP_MOVING)
    assert cluster.path()[0] == "TCP"


def test_ucx_keeps_its_tensors_through_a_long_cut_of_rdma_alone(fabric, start_apart):
    _, worker = start_apart("ucx", grace="12s")
    worker.run("held = store(2, 4 * MIB)")
    with (
        fabric.dropping(RDMA),
        pytest.raises(mtier.MTierServiceUnavailableError, match="though TCP does"),
    ):
        worker.run("whole(held)")
    assert worker.run("whole(held)")


def test_a_killed_client_leaves_nothing_and_harms_nobody(fabric, start_cluster, start_worker):
    cluster = start_cluster()
    victim, other = start_worker(cluster.daemon), start_worker(cluster.daemon)
    other.run("held = store(1, MIB, 3)")
    before = leased(cluster.agent), fabric.queue_pairs(cluster.agent.pid)
    victim.run(KEEP_MOVING)
    fabric.await_packets(1000)
    victim.kill()
    until(lambda: (leased(cluster.agent), fabric.queue_pairs(cluster.agent.pid)) == before)
    assert other.run("whole(held, 3) and whole(store(2, 4 * MIB, 7), 7)")


def test_a_forked_child_has_all_its_memory_and_goes_over_tcp(fabric, start_cluster, start_worker):
    cluster = start_cluster()
    worker = start_worker(cluster.daemon)
    worker.run(KEEP_MOVING)
    child = worker.run("""
        own = pattern(16 * MIB, 8)
        going = mtier.offload(own, non_blocking=True)
        ready, say = os.pipe()

        def body():
            assert torch.equal(own, pattern(16 * MIB, 8)) and whole(store(1, MIB, 9), 9)
            os.write(say, b"!")
            signal.pause()

        child = in_child(body)
        os.close(say)
        assert os.read(ready, 1) == b"!"
        child
    """)
    until(lambda: cluster.path()[0] == "UCX and TCP", "both reports")
    assert "spawn" in cluster.path()[1]
    worker.run(f"os.kill({child}, signal.SIGKILL)")
    fabric.await_packets(2000)
    assert worker.run(STOP_MOVING)
    assert worker.run("going.wait(); whole([going], 8)")
    assert cluster.path() == ("UCX", "")


@pytest.mark.parametrize("lost", [RDMA, FULL_RDMA_PACKETS], ids=["all", "full packets"])
def test_ucx_that_cannot_connect_fails_within_the_time_out(fabric, start_cluster, file, lost):
    cluster = start_cluster("ucx", env=only_device(AGENT))
    began = time.monotonic()
    with fabric.dropping(lost):
        result = cluster.ctl("push", file, "file", env=only_device(NODE))
    assert time.monotonic() - began < TIMEOUT
    assert result.returncode != 0
    assert "UCX does not get through, though TCP does" in result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr


def test_auto_shows_the_path_that_clients_take(fabric, start_cluster, file):
    cluster = start_cluster(env=only_device(AGENT))
    with fabric.dropping(RDMA):
        result = cluster.ctl("push", file, "file", env=only_device(NODE))
    assert result.returncode == 0
    [line] = result.stderr.splitlines()
    assert "is reached over TCP" in line
    transport, fallback = cluster.path()
    assert transport == "TCP"
    assert "UCX does not get through" in fallback
    assert "ucx_perftest" in " ".join(cluster.ctl("doctor").stdout.split())

    output("pull", "file", f"{file}.copy", "--socket", cluster.daemon.socket, env=only_device(NODE))
    assert cluster.path() == ("UCX", "")


@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_a_clients_low_lock_limit_gives_one_line(fabric, start_cluster, file, transport):
    cluster = start_cluster(transport)
    result = cluster.ctl("push", file, "file", prefix=with_lock_limit(8 * MIB))
    assert result.returncode == 0
    [line] = result.stderr.splitlines()
    assert "the limit is 8.0 MiB. Run ulimit -l unlimited" in line
    assert transport == "ucx" or cluster.path()[0] == "TCP"


def test_an_agents_low_lock_limit_is_shown_at_the_node(start_cluster, file):
    cluster = start_cluster(prefix=with_lock_limit(8 * MIB))
    result = cluster.ctl("push", file, "file")
    assert (result.returncode, result.stderr) == (0, "")
    transport, fallback = cluster.path()
    assert transport == "TCP"
    assert "at the agent, RDMA needs" in fallback


def test_a_lease_larger_than_the_lock_limit_goes_over_rdma(
    fabric, start_agent, start_node, tmp_path
):
    limit = with_lock_limit(256 * MIB)
    agent = start_agent("kind=host,size=512MiB,reserve=0", host=address(AGENT), prefix=limit)
    cluster = Cluster(agent, start_node(agent.bank_spec()))
    with (tmp_path / "file").open("wb") as large:
        large.truncate(260 * MIB)
    before = fabric.packets()
    result = cluster.ctl("push", large.name, "file", prefix=limit)
    assert (result.returncode, result.stderr) == (0, "")
    assert fabric.packets() - before > 260 * MIB // PACKET_BYTES
    assert "UCX:" not in agent.log()
