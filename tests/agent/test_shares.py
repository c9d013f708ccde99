"""Shares at an agent."""

import os
import signal
import socket
import struct

from tests.agent.speaker import PAGE, Code, digest, refused
from tests.agent.support import unread
from tests.daemon.wire import open_descriptors
from tests.dpu.support import stopped
from tests.harness import MIB, until


def test_share_passes_between_holders_and_is_read_only(start_node, bank):
    node = start_node(bank)
    writer, reader, data = node.holder(), node.holder(), os.urandom(MIB)
    lease, data_conn = writer.lease(MIB), writer.data_connection()
    data_conn.write(lease, data)
    share = writer.publish(lease, "weights", manifest=b"m" * MIB)
    assert (share.name, share.uid, share.size_bytes) == ("weights", 1000, MIB)
    assert writer.publish(lease, "weights", manifest=b"m" * MIB) == share
    with refused(Code.NOT_FOUND):
        data_conn.write(lease, bytes(PAGE))
    writer.ask(farewell={})

    hold, data_conn = reader.attach("weights"), reader.data_connection()
    reader.attach("weights", hold)
    assert reader.attached.manifest == b"m" * MIB
    assert reader.attached.segment.size_bytes == MIB
    assert node.shares()["weights"].readers == 1
    assert reader.control_connection().welcome.lease_ids == [hold]
    with refused(Code.PERMISSION_DENIED, "share"):
        data_conn.write(hold, bytes(PAGE))
    with refused(Code.INVALID_ARGUMENT):
        reader.publish(hold, "copy")
    with refused(Code.INVALID_ARGUMENT):
        reader.lease(MIB, hold)
    node.unpublish("weights")
    assert data_conn.read(hold, (0, MIB)) == data
    reader.release(hold)
    until(lambda: node.leased() == 0)


def test_other_users_get_only_public_shares(start_node, bank):
    node = start_node(bank)
    owner, other, data = node.holder(uid=54321), node.holder(uid=54322), os.urandom(PAGE)
    owner.share("private", data)
    owner.share("open", data, is_public=True)
    assert list(node.shares(uid=54322)) == ["54321/open"]
    assert other.data_connection().read(other.attach("54321/open"), (0, PAGE)) == data
    with refused(Code.PERMISSION_DENIED):
        other.attach("54321/private")
    with refused(Code.NOT_FOUND):
        other.attach("open")
    with refused(Code.PERMISSION_DENIED):
        node.unpublish("54321/open", uid=54322)


def test_refused_publish_leaves_a_lease_that_can_be_written(start_node, bank):
    node = start_node(bank)
    holder, old, new = node.holder(), os.urandom(2 * PAGE), os.urandom(2 * PAGE)
    holder.share("taken", old)
    hold, lease, data_conn = (
        holder.attach("taken"),
        holder.lease(2 * PAGE),
        holder.data_connection(),
    )
    data_conn.write(lease, new[:PAGE])
    with refused(Code.ALREADY_EXISTS):
        holder.publish(lease, "taken")
    data_conn.write(lease, new[PAGE:], at=PAGE)
    holder.publish(lease, "taken", replace=True)
    assert data_conn.read(holder.attach("taken"), (0, 2 * PAGE)) == new
    assert data_conn.read(hold, (0, 2 * PAGE)) == old


def test_publish_ends_a_write_that_was_given_up(start_node, bank):
    node = start_node(bank, grace=3600)
    holder, data = node.holder(), os.urandom(2 * PAGE)
    lease, data_conn, stalled = (
        holder.lease(2 * PAGE),
        holder.data_connection(),
        holder.data_connection(),
    )
    stalled.stall(lease, data)
    until(lambda: unread(node.agent, stalled) == 0)
    data_conn.write(lease, data)
    holder.publish(lease, "whole")
    assert stalled.await_end() == b""
    assert data_conn.read(holder.attach("whole"), (0, 2 * PAGE)) == data


def test_request_that_was_reset_before_it_began_is_dropped_quietly(node):
    node.holder().share("w", bytes(PAGE))
    before, log = open_descriptors(node.agent), node.agent.log()
    node.reconnect()
    with stopped(node.agent):
        node.daemon.send(holder={"uid": 1000}, unpublish={"name": b"w"})
        node.daemon.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        node.daemon.close()
    until(lambda: open_descriptors(node.agent) <= before, "the connection to end")
    node.reconnect()
    assert (list(node.shares()), node.agent.log()) == (["w"], log)


def test_transient_share_ends_with_its_holder(node):
    holder = node.holder()
    holder.share("passing", bytes(PAGE), transient=True)
    assert list(node.shares()) == ["passing"]
    holder.control_connection().send(farewell={})
    until(lambda: not node.shares() and node.leased() == 0)


def test_largest_manifest_goes_both_ways(node):
    holder, manifest = node.holder(), bytes(32 * MIB)
    holder.share("large", bytes(PAGE), manifest=manifest)
    holder.attach("large")
    assert holder.attached.manifest == manifest


def test_restart_keeps_disk_shares(start_node, disk):
    node = start_node(disk)
    data = os.urandom(MIB)
    node.holder().share("durable", data, manifest=b"layout")
    node.agent.stop(signal.SIGKILL)
    node.agent.start()
    node.reconnect()
    reader = node.holder()
    assert reader.data_connection().read(reader.attach("durable"), (0, MIB)) == data
    assert reader.attached.manifest == b"layout"


def test_damage_on_the_drive_is_data_loss_for_its_page_alone(start_node, disk, tmp_path):
    node = start_node(disk)
    holder, data = node.holder(), os.urandom(2 * PAGE)
    holder.share("worn", data)
    (path,) = (one for one in (tmp_path / "ssd").rglob("*") if one.stat().st_size > 2 * PAGE)
    with path.open("r+b") as file:
        file.write(bytes([data[0] ^ 1]))
    hold, data_conn = holder.attach("worn"), holder.data_connection()
    with refused(Code.DATA_LOSS, "at the agent"):
        data_conn.read(hold, (0, PAGE), digest=digest(data[:PAGE]))
    assert data_conn.read(hold, (PAGE, PAGE), digest=digest(data[PAGE:])) == data[PAGE:]
