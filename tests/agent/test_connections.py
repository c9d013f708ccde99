"""Callers that are wrong, slow or too many. Each is refused, and the agent goes on serving."""

import os
import random
import resource

from tests.agent.speaker import CONTROL, DAEMON, DATA, PAGE, Code, frame, key_name, prefix, refused
from tests.daemon.wire import open_descriptors
from tests.harness import MIB, until


def assert_serves(node):
    node.reconnect()
    holder, data = node.holder(), os.urandom(PAGE)
    lease, data_conn = holder.lease(PAGE), holder.data_connection()
    data_conn.write(lease, data)
    assert data_conn.read(lease, (0, PAGE)) == data


def limit_files(agent, count):
    _, hard = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (count, hard))


def test_only_the_right_key_is_welcomed(node):
    token, owner, other = node.agent.token.encode(), node.holder(), node.holder()
    owner.lease(MIB)
    data_conn = owner.data_connection()
    for key, role, holder_id in (
        (b"another token", DAEMON, b""),
        (owner.key, DAEMON, b""),
        (other.key, DATA, owner.id),
        (other.key, CONTROL, owner.id),
        (token, DATA, owner.id),
    ):
        connection = node.open()
        with refused(Code.PERMISSION_DENIED, "token_file"):
            connection.greet(key, role, holder_id=holder_id, epoch=9)
        assert connection.await_end() == b""
    assert data_conn.read(owner.lease(MIB), (0, PAGE)) == bytes(PAGE)
    assert node.agent.token not in node.agent.log()


def test_a_key_serves_only_the_caller_that_it_was_made_for(node):
    owner, other = node.holder(), node.holder()
    for role, holder_id in ((DAEMON, b""), (DATA, owner.id), (CONTROL, owner.id)):
        connection = node.open().prove(other.key, key_name(other.id))
        with refused(Code.PERMISSION_DENIED, "whose key was proved"):
            connection.hello(role, holder_id=holder_id)
        assert connection.await_end() == b""


def test_replayed_handshake_is_refused(node):
    second = node.open()
    second.sendall(b"".join(node.daemon.flights))
    second.reply("Handshake")
    with refused(Code.PERMISSION_DENIED):
        second.reply("Handshake")


def test_flights_that_are_not_a_handshake_are_refused(node):
    connection = node.open()
    connection.sendall(frame("Handshake", records=b"not a record of TLS"))
    with refused(Code.FAILED_PRECONDITION, "TLS handshake failed"):
        connection.reply("Handshake")
    connection = node.open()
    connection.sendall(node.daemon.flights[0] + frame("Handshake"))
    connection.reply("Handshake")
    with refused(Code.INVALID_ARGUMENT, "did not end the handshake"):
        connection.reply("Handshake")


def test_keys_may_be_updated_as_they_are_after_much_data(node):
    holder, data = node.holder(), os.urandom(MIB)
    lease, data_conn = holder.lease(MIB), holder.data_connection()
    for _ in range(2):
        data_conn.tls.update_keys()
        data_conn.write(lease, data)
        assert data_conn.read(lease, (0, MIB)) == data


def test_in_clear_the_token_is_still_proved(start_node):
    node = start_node(encrypt=False)
    assert node.daemon.tls is None
    with refused(Code.PERMISSION_DENIED, "token_file"):
        node.open().greet(b"another token", DAEMON)
    assert_serves(node)


def test_malformed_hellos_are_refused(node):
    token, holder = node.agent.token.encode(), node.holder()
    with refused(Code.FAILED_PRECONDITION, "version 3", "version 2"):
        node.open().greet(token, DAEMON, protocol_version=3)
    for key, role, fields in (
        (token, 0, {}),
        (token, 9, {}),
        (token, DAEMON, {"holder_id": holder.id}),
        (holder.key, DATA, {"holder_id": b"short"}),
        (holder.key, CONTROL, {"holder_id": holder.id, "ucx_address": b"x", "in_clear": True}),
        (holder.key, DATA, {"holder_id": holder.id, "ucx_address": b"x"}),
    ):
        connection = node.open().prove(key, key_name(b"" if key == token else holder.id))
        with refused(Code.INVALID_ARGUMENT):
            connection.hello(role, **fields)
    with refused(Code.INVALID_ARGUMENT, "id"):
        node.daemon.call(lease={"lease_id": 1, "least_bytes": 1})


def test_data_connection_with_no_real_ucx_address_is_dropped(start_node):
    node = start_node(encrypt=False)
    holder = node.holder()
    if node.daemon.welcome.has_ucx:
        data_conn = holder.data_connection(ucx_address=b"not an address of a worker")
        assert data_conn.welcome.ucx_address
        assert data_conn.await_end() == b""
    else:
        with refused(Code.FAILED_PRECONDITION, "UCX"):
            holder.data_connection(ucx_address=b"not an address of a worker")
    assert_serves(node)


def test_handshake_and_records_may_come_a_byte_at_a_time(node):
    connection = node.open()

    def dribble(data):
        for byte in data:
            connection.socket.sendall(bytes([byte]))
            node.chain()

    connection.prove(node.agent.token.encode(), key_name(b""), dribble).hello(DAEMON)
    dribble(connection.tls.encrypt(frame("AgentRequest", find_bank={})))
    assert connection.reply().find_bank.banks


def test_each_role_may_ask_only_its_own(node):
    holder = node.holder()
    lease = holder.lease(MIB)
    for connect, request in (
        (holder.data_connection, {"lease": {"lease_id": 1, "least_bytes": 1}}),
        (holder.data_connection, {"farewell": {}}),
        (holder.data_connection, {"list_shares": {}}),
        (holder.control_connection, {"attach": {"lease_id": 1, "name": b"x"}}),
        (holder.control_connection, {"read": {"lease_id": lease}}),
        (lambda: node.daemon, {"read": {"lease_id": lease}}),
        (lambda: node.daemon, {"write": {"lease_id": lease}}),
    ):
        with refused(Code.PERMISSION_DENIED, *request):
            connect().call(holder=holder.identity, **request)
    node.reconnect()
    with refused(Code.FAILED_PRECONDITION, "matching versions"):
        node.daemon.call()
    assert node.leased() == MIB


def test_control_connection_cannot_speak_for_another_holder(node):
    owner, other = node.holder(), node.holder()
    lease = owner.lease(MIB)
    other.lease(2 * MIB)
    control = other.control_connection()
    control.send(holder=owner.identity, release={"lease_ids": [lease]})
    control.send(holder=owner.identity, farewell={})
    until(lambda: node.leased() == MIB)
    assert owner.control_connection().welcome.lease_ids == [lease]


def test_garbage_ends_its_connection_and_barely_reaches_the_log(node):
    holder, token = node.holder(), node.agent.token.encode()
    lease, noise = holder.lease(MIB), random.Random(1)
    garbage = [b"GET / HTTP/1.1\r\nHost: \x1b[2J\r\n\r\n", prefix(2**32 - 1), prefix(3) + b"abc"]
    garbage += [noise.randbytes(64) for _ in range(20)]
    for connect in (
        node.open,
        holder.data_connection,
        holder.control_connection,
        lambda: node.open().greet(token, DAEMON),
    ):
        for data in garbage:
            connection = connect()
            connection.sendall(data)
            assert connection.await_end() == b""
    stranger = node.open()
    stranger.socket.sendall(prefix(MIB // 16))
    assert stranger.await_end() == b""
    assert holder.control_connection().welcome.lease_ids == [lease]
    assert_serves(node)
    lines = node.agent.log().splitlines()
    assert 0 < sum("dropped" in line for line in lines) <= 40
    assert all(line.isprintable() for line in lines)


def test_silent_connections_make_way_and_then_run_out_of_time(node):
    limit_files(node.agent, 256)
    before, slow = open_descriptors(node.agent), node.open()
    silent = [node.open(source="127.0.0.2") for _ in range(300)]
    assert open_descriptors(node.agent) <= before + 64
    slow.greet(node.agent.token.encode(), DAEMON)
    assert_serves(node)
    with refused(Code.UNAVAILABLE, "too many"):
        silent[0].reply("Handshake")
    silent[-1].socket.sendall(prefix(100))
    with refused(Code.UNAVAILABLE, "did not end within"):
        silent[-1].reply("Handshake")


def test_running_out_of_descriptors_refuses_newcomers_only(start_node, bank):
    node = start_node(bank, grace=3600)
    holder, data = node.holder(), os.urandom(PAGE)
    lease, data_conn = holder.lease(MIB), holder.data_connection()
    data_conn.write(lease, data)
    limit_files(node.agent, open_descriptors(node.agent) + 20)
    with refused(Code.UNAVAILABLE, "open files"):
        holder.data_connection()
    leases = []
    with refused(Code.RESOURCE_EXHAUSTED, "open files"):
        while True:
            leases.append(holder.lease(PAGE))
    with refused(Code.RESOURCE_EXHAUSTED, "open files"):
        for _ in range(20):
            node.holder().lease(PAGE)
    assert data_conn.read(lease, (0, PAGE)) == data
    limit_files(node.agent, 1024)
    assert sorted(holder.control_connection().welcome.lease_ids) == sorted([lease, *leases])
    assert_serves(node)


def test_control_connections_of_one_holder_are_limited(node):
    holder = node.holder()
    first, *_ = (holder.control_connection() for _ in range(5))
    assert first.await_end() == b""


def test_holders_are_limited_and_those_that_have_left_make_way(start_node):
    node = start_node(grace=3600)
    holders = [node.holder() for _ in range(4096)]
    for start in range(0, len(holders), 256):
        for holder in holders[start : start + 256]:
            node.daemon.send(holder=holder.identity, attach={"lease_id": 1, "name": b"nothing"})
        codes = {node.daemon.receive("AgentReply").refusal.code for _ in range(256)}
        assert codes == {Code.NOT_FOUND.value[0]}
    with refused(Code.RESOURCE_EXHAUSTED, "4096 clients"):
        node.holder().lease(PAGE)
    holders[0].ask(farewell={})
    assert_serves(node)
