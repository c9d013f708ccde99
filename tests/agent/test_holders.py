"""Leases, and what keeps them: control connections, epochs, the grace period and notices."""

import contextlib
import os
import signal

import pytest

from tests.agent.speaker import DAEMON, PAGE, Code, new_id, refused
from tests.agent.support import RAM, unread
from tests.daemon.wire import open_descriptors, thread_statuses
from tests.harness import MIB, on_fake_driver, until


def test_repeated_lease_is_the_same_segment(start_node, bank):
    node = start_node(bank)
    holder, data = node.holder(), os.urandom(PAGE)
    lease, data_conn = holder.lease(MIB), holder.data_connection()
    data_conn.write(lease, data)
    node.daemon.close()
    node.reconnect()
    holder.lease(MIB, lease)
    assert data_conn.read(lease, (0, PAGE)) == data
    assert node.leased() == MIB
    holder.release(lease, lease, new_id())
    until(lambda: node.leased() == 0)
    with refused(Code.NOT_FOUND):
        data_conn.read(lease, (0, PAGE))


def test_full_bank_overflows_and_then_refuses(start_node, disk):
    node = start_node("name=ram,kind=host,size=2MiB,reserve=0,overflow=ssd", disk)
    holder = node.holder()
    holder.lease(2 * MIB)
    lease = holder.lease(4 * MIB)
    assert holder.grant.bank_id == 1
    holder.data_connection().write(lease, os.urandom(PAGE))
    figures = [(bank.name, bank.leased_bytes) for bank in node.chain()]
    assert figures == [("ram", 2 * MIB), ("ssd", 4 * MIB)]
    assert [bank.name for bank in node.chain("SSD")] == ["ssd"]
    with refused(Code.RESOURCE_EXHAUSTED, '"ram"', '"ssd"'):
        holder.lease(128 * MIB)
    with refused(Code.NOT_FOUND, '"ram"'):
        node.chain("nowhere")


def test_gpu_banks_are_never_served(start_node, disk):
    banks = ["name=hbm,kind=gpu,size=64MiB,overflow=ssd", f"{disk},overflow=far"]
    node = start_node(*banks, "name=far,kind=gpu,size=64MiB", env=on_fake_driver())
    assert [(bank.name, bank.HasField("overflow_bank_id")) for bank in node.chain()] == [
        ("ssd", False)
    ]
    with refused(Code.FAILED_PRECONDITION, '"hbm"', "host and disk"):
        node.chain("hbm")
    with refused(Code.FAILED_PRECONDITION, '"hbm"'):
        node.holder().lease(MIB, accepted_handles=[2, 3, 4])
    holder = node.holder()
    holder.lease(64 * MIB, bank_id=1)
    with refused(Code.RESOURCE_EXHAUSTED):
        holder.lease(2 * MIB, bank_id=1, accepted_handles=[2, 3, 4, 5])


def test_agent_does_not_pass_on_to_another(start_node):
    far = start_node()
    far.holder().share("beyond", bytes(PAGE))
    node = start_node(f"{RAM},overflow=dpu", far.agent.bank_spec())
    holder = node.holder()
    assert [bank.name for bank in node.chain()] == ["ram"]
    assert not node.shares()
    with refused(Code.NOT_FOUND):
        holder.attach("beyond")
    with refused(Code.FAILED_PRECONDITION, '"dpu"'):
        holder.lease(MIB, bank_id=1)
    holder.lease(64 * MIB)
    with refused(Code.RESOURCE_EXHAUSTED):
        holder.lease(MIB, accepted_handles=[6])


def test_quota_is_for_each_holder(start_node):
    node = start_node(f"{RAM},client_quota=2MiB")
    holder = node.holder(pid=7, job=b"greedy\x1b")
    holder.lease(2 * MIB)
    with refused(Code.RESOURCE_EXHAUSTED, "client_quota", r'pid 7 "greedy\x1b"'):
        holder.lease(MIB)
    node.holder().lease(2 * MIB)


def test_only_holders_with_no_control_connection_expire(start_node):
    node = start_node(grace=1)
    early, returned, never, gone = (node.holder() for _ in range(4))
    assert early.control_connection().welcome.lease_ids == []
    data_conn, data = early.data_connection(), os.urandom(PAGE)
    kept = early.lease(MIB)
    data_conn.write(kept, data)
    control = returned.control_connection()
    regained = returned.lease(2 * MIB)
    control.close()
    assert returned.control_connection().welcome.lease_ids == [regained]
    never.lease(4 * MIB)
    control, orphan = gone.control_connection(), gone.data_connection()
    lost = gone.lease(8 * MIB)
    control.close()
    node.daemon.close()
    node.reconnect()

    until(lambda: node.leased() == 3 * MIB)
    assert "longer than the grace period" in node.agent.log()
    assert data_conn.read(kept, (0, PAGE)) == data
    assert returned.data_connection().read(regained, (0, PAGE)) == bytes(PAGE)
    with refused(Code.NOT_FOUND, "grace period"):
        orphan.read(lost, (0, PAGE))
    with refused(Code.NOT_FOUND, "grace period"):
        gone.publish(lost, "late")
    assert gone.control_connection().welcome.lease_ids == []
    assert orphan.read(gone.lease(MIB), (0, PAGE)) == bytes(PAGE)


@pytest.mark.parametrize("by", ["control", "daemon"])
def test_release_and_farewell_free_space_even_under_a_stalled_write(start_node, bank, by):
    node = start_node(bank, grace=3600)
    holder = node.holder()
    control, data_conn = holder.control_connection(), holder.data_connection()
    tell = control.send if by == "control" else holder.ask
    first, second = holder.lease(MIB), holder.lease(2 * MIB)
    tell(release={"lease_ids": [first]})
    until(lambda: node.leased() == 2 * MIB)
    data_conn.stall(second, bytes(MIB))
    until(lambda: unread(node.agent, data_conn) == 0)
    tell(farewell={})
    until(lambda: node.leased() == 0)
    assert data_conn.await_end() == b""
    assert holder.data_connection().read(holder.lease(MIB), (0, PAGE)) == bytes(PAGE)


def test_write_that_was_given_up_cannot_land_on_a_later_one(start_node, bank):
    node = start_node(bank, grace=3600)
    holder, bystander = node.holder(), node.holder().data_connection(epoch=1)
    lease, stale, fresh = holder.lease(MIB), os.urandom(2 * PAGE), os.urandom(2 * PAGE)
    control, old = holder.control_connection(epoch=1), holder.data_connection(epoch=1)
    old.stall(lease, stale)
    new = holder.data_connection(epoch=2)
    new.write(lease, fresh)
    with contextlib.suppress(ConnectionError):
        old.sendall(stale[PAGE:])
    assert old.await_end() == b""
    assert control.await_end() == b""
    for connect in (holder.data_connection, holder.control_connection):
        with refused(Code.UNAVAILABLE, "later connection"):
            connect(epoch=1)
    assert holder.control_connection(epoch=2).welcome.lease_ids == [lease]
    assert new.read(lease, (0, 2 * PAGE)) == fresh
    with refused(Code.NOT_FOUND):
        bystander.read(lease, (0, PAGE))


def test_data_connections_beyond_queue_depth_replace_the_closed_or_else_the_idlest(start_node):
    holder = start_node(queue_depth=2).holder()
    lease, first = holder.lease(MIB), holder.data_connection()
    assert first.welcome.queue_depth == 2
    for _ in range(50):
        holder.data_connection().close()
    forgotten = holder.data_connection()
    first.read(lease, (0, PAGE))
    third = holder.data_connection()
    assert forgotten.await_end() == b""
    assert first.read(lease, (0, PAGE)) == third.read(lease, (0, PAGE))


@pytest.mark.parametrize("asker", ["another", "itself"])
def test_cached_leases_are_trimmed_for_a_lease(node, asker):
    holder = node.holder()
    control = holder.control_connection()
    cached = holder.lease(64 * MIB)
    identity = (holder if asker == "itself" else node.holder()).identity
    node.daemon.send(holder=identity, lease={"lease_id": 1, "least_bytes": MIB})
    notice = control.reply().notice
    assert notice.trim_bank_ids == [0]
    control.send(release={"lease_ids": [cached]})
    control.send(report={"sequence": notice.sequence})
    assert node.daemon.reply().lease.size_bytes == MIB


def test_holder_is_listed_on_the_agents_machine(node, local):
    holder = node.holder(uid=1234, pid=77, job=b"llama", command=b"python \xff")
    holder.lease(2 * MIB)
    control, admin = holder.control_connection(), local(node.agent)
    asked = admin.start("ListClients")
    notice = control.reply().notice
    assert notice.trim_bank_ids == []
    report = {"sequence": notice.sequence, "holdings": [{"bank_id": 9, "active_bytes": MIB}]}
    control.send(report=report)
    asked.result()

    def listed():
        return next(one for one in admin.call("ListClients").clients if one.uid == 1234)

    client = until(lambda: (one := listed()).holdings[0].active_bytes and one)
    assert (client.pid, client.job, client.command) == (77, "llama", "python \ufffd")
    assert (client.holdings[0].leased_bytes, client.holdings[0].active_bytes) == (2 * MIB, MIB)


def test_unanswered_notices_merge_and_reach_the_next_control_connection(node, local):
    holder = node.holder()
    holder.lease(MIB)
    stopped, admin = holder.control_connection(), local(node.agent)
    for call in [admin.start("ListClients") for _ in range(8)]:
        call.result()
    first = stopped.reply().notice
    holder.release(holder.lease(MIB))  # a sign of life, however long that took
    trim = admin.start("Trim")
    control = holder.control_connection(epoch=1)
    assert stopped.await_end() == b""
    while not (notice := control.reply().notice).trim_bank_ids:
        control.send(report={"sequence": notice.sequence})
    assert notice.sequence > first.sequence
    control.send(report={"sequence": notice.sequence})
    trim.result()


def test_threads_descriptors_and_bytes_return_to_where_they_began(start_node, bank):
    node = start_node(bank, grace=1)

    def footprint():
        threads = [one for one in thread_statuses(node.agent) if one["Name"] == "agent-peer"]
        return len(threads), open_descriptors(node.agent), node.leased()

    before = footprint()
    for number in range(40):
        holder = node.holder()
        lease = holder.lease(MIB)
        connections = [
            holder.control_connection(),
            holder.data_connection(),
            holder.data_connection(),
            node.open(),
        ]
        connections.append(node.open().greet(node.agent.token.encode(), DAEMON))
        connections[1].write(lease, bytes(PAGE))
        connections[2].stall(lease, bytes(2 * PAGE))
        if number % 2:
            connections[0].send(farewell={})
        for connection in connections:
            connection.close()
    until(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_restart_keeps_the_port_and_loses_leases(start_node, bank, how):
    node = start_node(bank, grace=3600, staging="1MiB")
    holder = node.holder()
    lease, boot = holder.lease(MIB), holder.control_connection().welcome.boot_id
    for _ in range(3):
        holder.data_connection().stall(lease, bytes(MIB))
    node.open()
    assert node.agent.stop(how) == (0 if how == signal.SIGTERM else -how)
    node.agent.start()
    welcome = holder.control_connection().welcome
    assert welcome.boot_id != boot
    assert welcome.lease_ids == []
    data_conn = holder.data_connection()
    with refused(Code.NOT_FOUND, "restarted"):
        data_conn.read(lease, (0, PAGE))
    node.reconnect()
    assert data_conn.read(holder.lease(MIB), (0, PAGE)) == bytes(PAGE)
