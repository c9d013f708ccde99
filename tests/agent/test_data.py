"""Reads and writes on lanes."""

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
    lease, lane, data = holder.lease(4 * MIB), holder.lane(), os.urandom(2 * MIB)
    assert holder.grant.size_bytes == 4 * MIB
    assert [field.name for field, _ in holder.grant.ListFields()] == ["size_bytes"]
    lane.write(lease, data, at=2 * MIB)
    assert lane.read(lease, (2 * MIB, 2 * MIB)) == data
    assert lane.read(lease, (2 * MIB, PAGE), digest=digest(data[:PAGE])) == data[:PAGE]
    assert lane.read(lease, (0, PAGE)) == bytes(PAGE)
    assert lane.read(lease) == lane.read(lease, (4 * MIB, 0)) == b""
    lane.write(lease, b"")


def test_scattered_ranges_keep_their_order(start_node, bank):
    holder = start_node(bank, chunk="4MiB").holder()
    lease, lane, data = holder.lease(8 * MIB), holder.lane(), os.urandom(4 * MIB)
    ranges = [(page * PAGE, PAGE) for page in random.Random(1).sample(range(2048), 1024)]
    lane.write(lease, data, ranges=ranges)
    assert lane.read(lease, *ranges, digest=digest(data)) == data
    assert lane.read(lease, ranges[3]) == data[3 * PAGE : 4 * PAGE]
    lane.write(lease, data[: 3 * PAGE], ranges=[(PAGE, PAGE), (2 * PAGE, PAGE), (0, PAGE)])
    assert lane.read(lease, (0, 3 * PAGE)) == data[2 * PAGE : 3 * PAGE] + data[: 2 * PAGE]


def test_write_with_no_digest_is_told_the_checksums(start_node, bank):
    holder = start_node(bank).holder()
    data = os.urandom(5 * PAGE)
    assert holder.lane().write(holder.lease(MIB), data, digest=None).checksums == checksums(data)


def test_wrong_digest_is_data_loss_and_a_retry_mends_it(start_node, bank):
    holder = start_node(bank).holder()
    lease, lane, data = holder.lease(MIB), holder.lane(), os.urandom(2 * PAGE)
    with refused(Code.DATA_LOSS, "on the way"):
        lane.write(lease, bytes([data[0] ^ 1]) + data[1:], digest=digest(data))
    with refused(Code.DATA_LOSS, "at the agent"):
        lane.read(lease, (0, len(data)), digest=digest(data))
    lane.write(lease, data)
    assert lane.read(lease, (0, len(data)), digest=digest(data)) == data


def test_bad_ranges_are_refused_and_the_lane_goes_on(start_node, bank):
    holder = start_node(bank).holder()
    lease, lane = holder.lease(MIB), holder.lane()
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
            lane.write(lease, b"x" * sum(length for _, length in ranges), ranges=ranges)
        with refused(Code.INVALID_ARGUMENT):
            lane.read(lease, *ranges)
    assert lane.read(lease, (0, MIB)) == bytes(MIB)


@pytest.mark.parametrize("ranges", [[(0, 2 * MIB + PAGE)], [(0, PAGE), (0, 2**64 - PAGE)]])
def test_more_than_a_chunk_is_refused(node, ranges):
    holder = node.holder()
    lease, lane = holder.lease(4 * MIB), holder.lane()
    with refused(Code.INVALID_ARGUMENT, "2.0 MiB"):
        lane.read(lease, *ranges)
    with refused(Code.INVALID_ARGUMENT, "2.0 MiB"):
        lane.call(write=data_request(lease, ranges))
    assert lane.await_end() == b""


def test_lane_reaches_only_its_own_holders_leases(node):
    owner, other, data = node.holder(), node.holder(), os.urandom(PAGE)
    lease = owner.lease(MIB)
    owner.lane().write(lease, data)
    other.lease(MIB)
    for lane in (other.lane(), node.holder().lane()):
        for wanted in (lease, new_id(), 0):
            with refused(Code.NOT_FOUND):
                lane.write(wanted, bytes(MIB))
            with refused(Code.NOT_FOUND):
                lane.read(wanted, (0, PAGE))
    other.release(lease)
    assert owner.lane().read(lease, (0, PAGE)) == data


@pytest.mark.parametrize("keys", [{}, {"staging": 1, "workers": 1, "chunk": 1}], ids=["", "tiny"])
def test_holders_move_data_at_once_whatever_the_tuning(start_node, bank, keys):
    node = start_node(bank, **keys)
    holders = [node.holder() for _ in range(3)]
    anchors = [holder.anchor() for holder in holders]
    jobs = [(holder.lease(MIB), holder.lane()) for holder in holders for _ in range(4)]
    step = min(anchors[0].welcome.chunk_bytes, 32 * KIB)

    def move(job):
        lease, lane = job
        parts = {at: os.urandom(step) for at in range(0, 32 * step, step)}
        for at, data in parts.items():
            lane.write(lease, data, at)
        return all(lane.read(lease, (at, step)) == data for at, data in parts.items())

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(pool.map(move, jobs))


def test_stalled_holder_gives_up_staging_once_for_all_its_lanes(start_node, disk):
    node = start_node(disk, staging="64KiB", grace=8)
    stopped, other, data = node.holder(), node.holder(), os.urandom(64 * KIB)
    stopped.anchor()
    other.anchor()
    lease, lanes = stopped.lease(MIB), [stopped.lane() for _ in range(4)]
    for lane in lanes:
        lane.stall(lease, data)
    until(lambda: all(unread(node.agent, lane) <= PAGE for lane in lanes))
    lease, lane = other.lease(MIB), other.lane()
    lane.write(lease, data)
    assert lane.read(lease, (0, len(data))) == data
    # A lane that never had the buffer ends with its bytes unread, which resets the connection.
    with pytest.raises(ConnectionResetError):
        [lane.socket.recv(1) for lane in lanes]


def test_silence_within_a_request_ends_the_lane_and_idleness_does_not(start_node):
    node = start_node(grace=1)
    holder = node.holder()
    holder.anchor()
    lease, idle = holder.lease(2 * MIB), holder.lane()

    def wakings():
        peers = [one for one in thread_statuses(node.agent) if one["Name"] == "agent-peer"]
        return {one["Pid"]: int(one["voluntary_ctxt_switches"]) for one in peers}

    before = wakings()
    in_payload, in_frame = holder.lane(), holder.lane()
    in_payload.stall(lease, bytes(MIB))
    in_frame.sendall(b"mtr1")
    assert in_payload.await_end() == in_frame.await_end() == b""
    assert len(before) == 3
    assert all(wakings()[thread] - count <= 4 for thread, count in before.items())
    assert idle.read(lease, (0, PAGE)) == bytes(PAGE)
