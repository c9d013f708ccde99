"""What any client may ask, and what a wrong one is told."""

import os
import random
import socket

from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.daemon.launchers import unshared
from tests.daemon.wire import CUDA_FD, Code, message, open_descriptors, refused
from tests.harness import KIB, MIB, PATIENCE, until


def test_banks_are_listed_with_no_token(start_daemon, wire):
    daemon = start_daemon("name=a,kind=host,size=8MiB,overflow=b", "name=b,kind=host,size=4MiB")
    anyone = wire(daemon)
    a, b = anyone.call("ListBanks").banks
    assert (a.id, a.name, a.state, a.overflow_bank_id) == (0, "a", "ready", 1)
    assert (b.capacity_bytes, b.available_bytes, b.leased_bytes) == (4 * MIB, 4 * MIB, 0)
    assert not b.HasField("overflow_bank_id")
    status = anyone.call("GetStatus")
    assert (status.pid, status.bank_count, status.client_count) == (daemon.pid, 2, 0)


def test_a_bank_is_found_by_name_number_or_node(start_daemon, wire):
    anyone = wire(
        start_daemon(
            "name=any,kind=host,size=4MiB", "name=near,kind=host,size=4MiB,numa_node=0,overflow=0"
        )
    )

    def chain(**request):
        return [bank.name for bank in anyone.call("FindBank", **request).banks]

    assert chain(bank="NEAR") == chain(bank="1") == chain(numa_node=0) == ["near", "any"]
    assert chain() == chain(numa_node=2**32 - 1) == ["any"]
    with refused(Code.NOT_FOUND, '"ssd"', '0 "any", 1 "near"'):
        chain(bank="ssd")


def test_health_and_reflection_are_served(daemon, wire):
    channel = wire(daemon).channel
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in ("", "mtier.v1.Tier"):
        reply = check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    with refused(Code.NOT_FOUND, "mtier.v1.Tier"):
        check(health_pb2.HealthCheckRequest(service="other"))
    reflection = ProtoReflectionDescriptorDatabase(channel)
    for service in ("mtier.v1.Tier", "grpc.health.v1.Health"):
        assert service in reflection.get_services()
        assert reflection.FindFileContainingSymbol(service).service


def test_clients_are_listed_as_the_kernel_and_their_reports_say(daemon, connect):
    worker = connect(daemon, job=b"llama\xff", command=b"x" * 5000)
    worker.lease(1, MIB)
    observer = connect(daemon, observer=True)
    listing = observer.start("ListClients")
    notice = worker.answer(holdings=[{"active_bytes": KIB}, {"bank_id": 9, "active_bytes": 1}])
    assert not notice.trim_bank_ids
    listing.result()
    # The listing waits only briefly for an answer, but the next has it.
    listing = observer.start("ListClients")
    worker.answer(holdings=[{"active_bytes": KIB}])
    (client,) = listing.result().clients
    assert (client.pid, client.uid) == (os.getpid(), os.geteuid())
    assert (client.job, client.command) == ("llama\ufffd", "x" * 1024)
    assert list(client.holdings) == [message("Holding", leased_bytes=MIB, active_bytes=KIB)]
    with refused(Code.PERMISSION_DENIED, "observer"):
        observer.lease(1, MIB)


def test_a_missing_or_stale_token_is_refused(daemon, connect, wire):
    def assert_refused(token):
        stranger = wire(daemon)
        stranger.token = token
        shares = ("Publish", "Attach", "Unpublish", "ListShares")
        for method in ("Lease", "Release", "ListClients", "Trim", "Resize", *shares):
            with refused(Code.PERMISSION_DENIED, "mtier-token", "side socket"):
                stranger.call(method)

    gone, earlier = connect(daemon), connect(daemon)
    gone.lease(1, MIB)
    gone.close()
    earlier.await_leased(0)
    for token in (None, "0" * 32, gone.token):
        assert_refused(token)
    assert daemon.stop() == 0
    daemon.start()
    assert connect(daemon).welcome.boot_id != earlier.welcome.boot_id
    assert_refused(earlier.token)


def test_a_wrong_lease_request_says_what_to_send(daemon, connect):
    client = connect(daemon)
    for change, code, words in [
        ({"lease_id": 0}, Code.INVALID_ARGUMENT, ["lease_id", "Choose"]),
        ({"size": 0}, Code.INVALID_ARGUMENT, ["least_bytes", "Ask for"]),
        ({"size": 2**64 - 1}, Code.INVALID_ARGUMENT, ["least_bytes", "1.0 PiB"]),
        ({"gpu_uuid": b"abc"}, Code.INVALID_ARGUMENT, ["gpu_uuid", "Send 16"]),
        ({"accepted_handles": []}, Code.INVALID_ARGUMENT, ["accepted_handles", "Name"]),
        ({"accepted_handles": [CUDA_FD, 99]}, Code.FAILED_PRECONDITION, ["MEMFD", "Choose"]),
        ({"bank_id": 2**32 - 1}, Code.NOT_FOUND, ["4294967295", '0 "ram"']),
        ({"size": 17 * MIB}, Code.RESOURCE_EXHAUSTED, ["17.0 MiB", "16.0 MiB", "resize ram 24MiB"]),
    ]:
        with refused(code, *words):
            client.lease(**{"lease_id": 1, "size": MIB, **change})
    assert client.bank().peak_bytes == 0
    greedy = client.lease(1, MIB, preferred_bytes=2**64 - 1, overflow_limit=2**32 - 1)
    assert MIB <= greedy.size_bytes < 16 * MIB


def test_a_malformed_call_says_why(daemon, wire):
    anyone = wire(daemon)
    find = anyone.channel.unary_unary("/mtier.v1.Tier/FindBank")
    for request in (b"\xff\xff", b"\x0a\x01\xff"):
        with refused(Code.INVALID_ARGUMENT, "not this method's message", "service.proto"):
            find(request)
    with refused(Code.INVALID_ARGUMENT, "not this method's message"):
        anyone.channel.unary_unary("/mtier.v1.Tier/Attach")(b"\xff\xff")
    with refused(Code.INVALID_ARGUMENT, "missing"):
        anyone.channel.stream_unary("/mtier.v1.Tier/FindBank")(iter([]))
    with refused(Code.RESOURCE_EXHAUSTED, str(256 * KIB)):
        anyone.call("FindBank", bank="n" * MIB)
    with refused(Code.RESOURCE_EXHAUSTED, str(32 * MIB + 256 * KIB)):
        find(bytes(33 * MIB))
    with refused(Code.UNIMPLEMENTED, "no such method", "matching versions"):
        anyone.channel.unary_unary("/mtier.v1.Tier/Later")(b"")
    with refused(Code.NOT_FOUND, "\\x1b", '..."'):
        anyone.call("FindBank", bank="\x1b\u20ac" * 20_000)
    assert anyone.bank().name == "ram"


def test_bytes_that_are_not_grpc_end_only_their_connection(daemon, wire):
    anyone = wire(daemon)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    for noise in (b"GET / HTTP/1.1\r\n\r\n", preface + random.Random(0).randbytes(KIB)):
        with socket.socket(socket.AF_UNIX) as raw:
            raw.settimeout(PATIENCE)
            raw.connect(daemon.socket)
            raw.sendall(noise)
            while raw.recv(KIB):
                pass
    assert anyone.bank().name == "ram"


BAD_PACKETS = [
    (b"\xff\xff", ["not a ClientPacket", "side.proto"]),
    (bytes(16 * KIB + 1), ["too large", "16.0 KiB"]),
    (b"", ["empty", "Send"]),
]


def test_a_wrong_first_packet_is_refused_and_hung_up_on(daemon, connect, side):
    good = connect(daemon)
    report = message("ClientPacket", report={"sequence": 1}).SerializeToString()
    for packet, words in [*BAD_PACKETS, (report, ["no hello", "Send"])]:
        wrong = side(daemon)
        wrong.socket.send(packet)
        wrong.expect_refusal(Code.INVALID_ARGUMENT, *words)
        assert wrong.receive() == (None, [])
    assert good.call("GetStatus").client_count == 1


def test_another_protocol_version_is_refused_naming_both(daemon, connect, side):
    assert connect(daemon).welcome.protocol_version == 1
    newer = side(daemon)
    newer.hello(protocol_version=2)
    newer.expect_refusal(Code.FAILED_PRECONDITION, "version 2", "version 1", "matching versions")


def test_a_wrong_later_packet_costs_no_lease(daemon, connect):
    client = connect(daemon)
    client.lease(1, MIB)
    before = open_descriptors(daemon)
    client.side.hello()
    unknown_body = b"\x7a\x00"
    socket.send_fds(client.side.socket, [unknown_body], [client.side.socket.fileno()])
    for packet, words in BAD_PACKETS:
        client.side.socket.send(packet)
        client.side.expect_refusal(Code.INVALID_ARGUMENT, *words)
    until(lambda: open_descriptors(daemon) <= before, "descriptors to close")
    client.lease(2, MIB)
    assert client.bank().leased_bytes == 2 * MIB


def test_a_user_whom_the_daemon_cannot_tell_apart_is_refused(start_daemon, wire, side):
    daemon = start_daemon("kind=host,size=4MiB", prefix=unshared("--user"))
    assert wire(daemon).bank().state == "ready"
    unmapped = side(daemon)
    unmapped.hello()
    unmapped.expect_refusal(Code.PERMISSION_DENIED, "user namespace", "Map it")
