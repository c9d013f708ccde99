"""Reads and writes on data connections."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agent.speaker import PAGE, Code, checksums, data_request, digest, new_id, refused
from tests.agent.support import unread
from tests.daemon.wire import thread_statuses
from tests.harness import KIB, MIB, until


def test_pages_come_back_as_written(start_node, bank):
    holder = start_node(bank).holder()
    lease, data_conn, data = holder.lease(4 * MIB), holder.data_connection(), os.urandom(2 * MIB)
    assert holder.grant.size_bytes == 4 * MIB
    assert [field.name for field, _ in holder.grant.ListFields()] == ["size_bytes"]
    data_conn.write(lease, data, at=2 * MIB)
    assert data_conn.read(lease, (2 * MIB, 2 * MIB)) == data
    assert data_conn.read(lease, (2 * MIB, PAGE), digest=digest(data[:PAGE])) == data[:PAGE]
    assert data_conn.read(lease, (0, PAGE)) == bytes(PAGE)
    assert data_conn.read(lease) == data_conn.read(lease, (4 * MIB, 0)) == b""
    data_conn.write(lease, b"")


def test_scattered_ranges_keep_their_order(start_node, bank):
    holder = start_node(bank, chunk="4MiB").holder()
    lease, data_conn, data = holder.lease(8 * MIB), holder.data_connection(), os.urandom(4 * MIB)
    ranges = [(page * PAGE, PAGE) for page in random.Random(1).sample(range(2048), 1024)]
    data_conn.write(lease, data, ranges=ranges)
    assert data_conn.read(lease, *ranges, digest=digest(data)) == data
    assert data_conn.read(lease, ranges[3]) == data[3 * PAGE : 4 * PAGE]
    data_conn.write(lease, data[: 3 * PAGE], ranges=[(PAGE, PAGE), (2 * PAGE, PAGE), (0, PAGE)])
    assert data_conn.read(lease, (0, 3 * PAGE)) == data[2 * PAGE : 3 * PAGE] + data[: 2 * PAGE]


def test_write_with_no_digest_is_told_the_checksums(start_node, bank):
    holder = start_node(bank).holder()
    data = os.urandom(5 * PAGE)
    assert holder.data_connection().write(
        holder.lease(MIB), data, digest=None
    ).checksums == checksums(data)


def test_wrong_digest_is_data_loss_and_a_retry_mends_it(start_node, bank):
    holder = start_node(bank).holder()
    lease, data_conn, data = holder.lease(MIB), holder.data_connection(), os.urandom(2 * PAGE)
    with refused(Code.DATA_LOSS, "on the way"):
        data_conn.write(lease, bytes([data[0] ^ 1]) + data[1:], digest=digest(data))
    with refused(Code.DATA_LOSS, "at the agent"):
        data_conn.read(lease, (0, len(data)), digest=digest(data))
    data_conn.write(lease, data)
    assert data_conn.read(lease, (0, len(data)), digest=digest(data)) == data


def test_bad_ranges_are_refused_and_the_data_connection_goes_on(start_node, bank):
    holder = start_node(bank).holder()
    lease, data_conn = holder.lease(MIB), holder.data_connection()
    for ranges in (
        [(MIB, PAGE)],
        [(MIB - PAGE, 2 * PAGE)],
        [(2**64 - PAGE, 2 * PAGE)],
        [(1, PAGE)],
        [(0, 100)],
        [(0, PAGE), (2 * MIB, PAGE)],
        [(0, 0)] * 1025,
    ):
        with refused(Code.INVALID_ARGUMENT):
            data_conn.write(lease, b"x" * sum(length for _, length in ranges), ranges=ranges)
        with refused(Code.INVALID_ARGUMENT):
            data_conn.read(lease, *ranges)
    assert data_conn.read(lease, (0, MIB)) == bytes(MIB)


@pytest.mark.parametrize("ranges", [[(0, 2 * MIB + PAGE)], [(0, PAGE), (0, 2**64 - PAGE)]])
def test_more_than_a_chunk_is_refused(node, ranges):
    holder = node.holder()
    lease, data_conn = holder.lease(4 * MIB), holder.data_connection()
    with refused(Code.INVALID_ARGUMENT, "2.0 MiB"):
        data_conn.read(lease, *ranges)
    with refused(Code.INVALID_ARGUMENT, "2.0 MiB"):
        data_conn.call(write=data_request(lease, ranges))
    assert data_conn.await_end() == b""


def test_data_connection_reaches_only_its_own_holders_leases(node):
    owner, other, data = node.holder(), node.holder(), os.urandom(PAGE)
    lease = owner.lease(MIB)
    owner.data_connection().write(lease, data)
    other.lease(MIB)
    for data_conn in (other.data_connection(), node.holder().data_connection()):
        for wanted in (lease, new_id(), 0):
            with refused(Code.NOT_FOUND):
                data_conn.write(wanted, bytes(MIB))
            with refused(Code.NOT_FOUND):
                data_conn.read(wanted, (0, PAGE))
    other.release(lease)
    assert owner.data_connection().read(lease, (0, PAGE)) == data


@pytest.mark.parametrize("keys", [{}, {"staging": 1, "workers": 1, "chunk": 1}], ids=["", "tiny"])
def test_holders_move_data_at_once_whatever_the_tuning(start_node, bank, keys):
    node = start_node(bank, **keys)
    holders = [node.holder() for _ in range(3)]
    controls = [holder.control_connection() for holder in holders]
    jobs = [(holder.lease(MIB), holder.data_connection()) for holder in holders for _ in range(4)]
    step = min(controls[0].welcome.chunk_bytes, 32 * KIB)

    def move(job):
        lease, data_conn = job
        parts = {at: os.urandom(step) for at in range(0, 32 * step, step)}
        for at, data in parts.items():
            data_conn.write(lease, data, at)
        return all(data_conn.read(lease, (at, step)) == data for at, data in parts.items())

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(pool.map(move, jobs))


def test_stalled_holder_gives_up_staging_once_for_all_its_data_connections(start_node, disk):
    node = start_node(disk, staging="64KiB", grace=8)
    stopped, other, data = node.holder(), node.holder(), os.urandom(64 * KIB)
    stopped.control_connection()
    other.control_connection()
    lease, data_conns = stopped.lease(MIB), [stopped.data_connection() for _ in range(4)]
    for data_conn in data_conns:
        data_conn.stall(lease, data)
    until(lambda: all(unread(node.agent, data_conn) <= PAGE for data_conn in data_conns))
    lease, data_conn = other.lease(MIB), other.data_connection()
    data_conn.write(lease, data)
    assert data_conn.read(lease, (0, len(data))) == data
    # A connection that never had the buffer ends with its bytes unread, which resets it.
    with pytest.raises(ConnectionResetError):
        [data_conn.socket.recv(1) for data_conn in data_conns]


def test_silence_within_a_request_ends_the_data_connection_and_idleness_does_not(start_node):
    node = start_node(grace=1)
    holder = node.holder()
    holder.control_connection()
    lease, idle = holder.lease(2 * MIB), holder.data_connection()

    def wakings():
        peers = [one for one in thread_statuses(node.agent) if one["Name"] == "agent-peer"]
        return {one["Pid"]: int(one["voluntary_ctxt_switches"]) for one in peers}

    before = wakings()
    in_payload, in_frame = holder.data_connection(), holder.data_connection()
    in_payload.stall(lease, bytes(MIB))
    in_frame.sendall(b"mtr1")
    assert in_payload.await_end() == in_frame.await_end() == b""
    assert len(before) == 3
    assert all(wakings()[thread] - count <= 4 for thread, count in before.items())
    assert idle.read(lease, (0, PAGE)) == bytes(PAGE)
