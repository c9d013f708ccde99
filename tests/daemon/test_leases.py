"""Leases from grant to end: retries, overflow, trim notices, and clients that die or stall."""

import os
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.wire import CUDA_FD, Code, Side, open_descriptors, refused, thread_statuses
from tests.harness import KIB, MIB, PATIENCE, until


def test_a_repeated_lease_id_gives_the_same_segment(daemon, connect):
    client = connect(daemon)
    with client.map(7, MIB) as first:
        first[-4:] = b"mine"
    with refused(Code.INVALID_ARGUMENT, "differs"):
        client.lease(7, MIB, accepted_handles=[CUDA_FD])
    with client.map(7, MIB) as again, connect(daemon).map(7, MIB) as another_clients:
        assert again[-4:] == b"mine"
        assert another_clients[:] == bytes(MIB)
    assert client.bank().leased_bytes == 2 * MIB


def test_retries_at_once_make_one_segment(daemon, connect):
    client = connect(daemon)
    for call in [client.ask(1, 4 * MIB) for _ in range(8)]:
        assert call.result().size_bytes == 4 * MIB
    assert client.bank().peak_bytes == 4 * MIB


def test_a_release_ends_only_the_callers_own_lease_and_only_once(daemon, connect):
    a, b = connect(daemon), connect(daemon)
    a.lease(1, MIB)
    b.lease(1, 2 * MIB)
    b.lease(2, 4 * MIB)
    a.release(1, 1, 2, 99)
    a.await_leased(6 * MIB)
    assert a.bank().peak_bytes == 7 * MIB


def test_a_full_bank_overflows_as_far_as_the_client_allows(start_daemon, connect):
    daemon = start_daemon("name=a,kind=host,size=4MiB,overflow=b", "name=b,kind=host,size=8MiB")
    client = connect(daemon, job=b"llama")
    assert client.lease(1, 4 * MIB).bank_id == 0

    call = client.ask(2, MIB, overflow_limit=0)
    assert client.answer().trim_bank_ids == [0]
    largest = f'largest: pid {os.getpid()} "llama", 4.0 MiB'
    with refused(Code.RESOURCE_EXHAUSTED, "cannot lease 1.0 MiB", "4.0 MiB of 4.0 MiB", largest):
        call.result()

    call = client.ask(2, MIB)
    client.answer()
    assert call.result().bank_id == 1
    with refused(Code.RESOURCE_EXHAUSTED, 'bank "a"', 'Overflow bank "b"', "Free tensors"):
        client.lease(3, 9 * MIB)


def test_the_refusal_of_a_long_chain_still_arrives(start_daemon, connect):
    banks = [f"name={'n' * 60}{i},kind=host,size=1MiB,overflow={i + 1}" for i in range(200)]
    client = connect(start_daemon(*banks, "name=last,kind=host,size=1MiB"))
    with refused(Code.RESOURCE_EXHAUSTED, "197 more", 'set overflow on bank "last"'):
        client.lease(1, 2 * MIB)


def test_an_idle_clients_cache_goes_to_one_that_needs_it(daemon, connect):
    idle, needy, bystander = connect(daemon), connect(daemon), connect(daemon)
    with idle.map(1, 16 * MIB) as cached:
        cached[:6] = b"secret"
        call = needy.ask(1, 16 * MIB)
        notice = idle.side.expect("notice")
    assert notice.trim_bank_ids == [0]
    idle.release(1)
    idle.side.send(report={"sequence": notice.sequence})
    assert call.result().size_bytes == 16 * MIB
    with needy.descriptor(1) as file:
        assert file.read() == bytes(16 * MIB)
    assert not select.select([bystander.side.socket], [], [], 0)[0]


def test_a_client_that_never_answers_keeps_its_data_and_stalls_nobody(daemon, connect):
    mute, needy = connect(daemon), connect(daemon)
    with mute.map(1, 12 * MIB) as data:
        data[:4] = b"kept"
        call = needy.ask(1, 8 * MIB)
        notice = mute.side.expect("notice")
        assert connect(daemon).lease(1, MIB).size_bytes == MIB
        with refused(Code.RESOURCE_EXHAUSTED, "12.0 MiB"):
            call.result()
        assert data[:4] == b"kept"
    # It is left alone until it catches up, and then asked again.
    needy.call("ListClients")
    assert not select.select([mute.side.socket], [], [], 0)[0]
    mute.side.send(report={"sequence": notice.sequence})
    mute.side.socket.send(b"\xff")
    mute.side.expect("refusal")
    call = needy.ask(1, 8 * MIB)
    mute.side.expect("notice")
    mute.release(1)
    assert call.result().size_bytes == 8 * MIB


def test_many_waiting_leases_send_a_holder_one_notice(daemon, connect):
    holder, needy = connect(daemon), connect(daemon)
    holder.lease(1, 16 * MIB)
    for call in [needy.ask(lease, MIB) for lease in range(1, 17)]:
        assert call.exception().code() == Code.RESOURCE_EXHAUSTED
    assert holder.side.expect("notice").trim_bank_ids == [0]
    assert not select.select([holder.side.socket], [], [], 0)[0]


def test_a_client_that_never_reads_harms_only_itself(daemon, connect):
    deaf, healthy = connect(daemon), connect(daemon)
    granted = 0
    with refused(Code.UNAVAILABLE, "Keep reading the side socket"):
        for granted in range(1000):
            deaf.ask(granted + 1, 4 * KIB).result()
    healthy.await_leased(granted * 4 * KIB)
    with refused(Code.RESOURCE_EXHAUSTED):
        healthy.lease(1, 16 * MIB)
    healthy.lease(1, MIB)
    deaf.close()
    healthy.await_leased(MIB)


@pytest.mark.parametrize("how", ["cancels", "dies"])
def test_a_lease_that_is_given_up_while_it_waits_leaves_nothing(daemon, connect, how):
    holder, quitter = connect(daemon), connect(daemon)
    holder.lease(1, 16 * MIB)
    call = quitter.ask(1, MIB)
    holder.side.expect("notice")
    if how == "cancels":
        call.cancel()
        # A retry runs only once the first call has ended.
        with refused(Code.RESOURCE_EXHAUSTED):
            quitter.lease(1, 17 * MIB)
        holder.release(1)
    else:
        quitter.side.close()
        until(lambda: holder.call("GetStatus").client_count == 1)
        holder.release(1)
        with refused(Code.UNAVAILABLE, "closed"):
            call.result()
    holder.await_leased(0)


def test_the_room_of_a_client_that_just_went_is_granted_at_once(daemon, connect):
    for _ in range(20):
        client = connect(daemon)
        assert client.lease(1, 13 * MIB).size_bytes == 13 * MIB
        client.side.close()


def test_a_segment_counts_while_any_process_still_maps_it(daemon, connect):
    gone, needy = connect(daemon), connect(daemon)
    with gone.map(1, 16 * MIB) as orphan:
        orphan[:4] = b"kept"
        gone.close()
        with refused(Code.RESOURCE_EXHAUSTED, "16.0 MiB are still mapped"):
            needy.lease(1, MIB)
        assert orphan[:4] == b"kept"
    needy.await_leased(0)


def test_a_death_ends_leases_though_another_process_keeps_the_socket(daemon, connect, cleanup):
    # The daemon takes whoever connects for the client.
    shared = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    script = (
        "import socket, sys; s = socket.socket(fileno=int(sys.argv[1])); s.connect(sys.argv[2]);"
        "print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, str(shared.fileno()), f"{daemon.socket}.fd"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[shared.fileno()], **pipes) as owner:
        owner.stdout.readline()
        client = connect(daemon, side=Side(connected=shared))
        client.lease(1, MIB)
        owner.kill()
    client.await_leased(0)
    assert client.side.receive() == (None, [])


def test_a_crowd_leaves_bytes_descriptors_and_threads_as_it_found_them(start_daemon, connect):
    daemon = start_daemon("kind=host,size=256MiB,reserve=0")
    watcher = connect(daemon)

    def threads():
        names = [status["Name"] for status in thread_statuses(daemon)]
        # gRPC's executor grows to two threads a core on a busy machine, and never shrinks.
        names = [name for name in names if name != "default-executo"]
        # It keeps a spare or two in each of its other pools.
        return len(names) - sum(min(names.count(name), 2) - 1 for name in set(names))

    def work(number):
        client = connect(daemon)
        for lease in range(1, 9):
            with client.map(lease, (1 + (number + lease) % 5) * 256 * KIB) as data:
                assert data[:8] == bytes(8)
                data[:8] = b"written!"
        client.release(*range(1, 9, 2))
        # Some go with a call in flight.
        if number % 2:
            client.ask(9, MIB)
        client.close()

    watcher.bank()
    descriptors, thread_count = open_descriptors(daemon), threads()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(48)))
    watcher.await_leased(0)
    assert watcher.bank().peak_bytes > 0
    until(lambda: open_descriptors(daemon) <= descriptors, "descriptors to close")
    until(lambda: threads() <= thread_count, "threads to end")
    assert watcher.call("GetStatus").client_count == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_data_outlives_a_daemon_that_stops_with_a_call_waiting(daemon, connect, how):
    holder = connect(daemon)
    with holder.map(1, 16 * MIB) as data:
        data[-4:] = b"kept"
        call = connect(daemon).ask(1, MIB)
        holder.side.expect("notice")
        assert daemon.stop(how) == (-how if how == signal.SIGKILL else 0)
        assert call.exception(PATIENCE).code() in (Code.UNAVAILABLE, Code.CANCELLED)
        assert holder.side.receive() == (None, [])
        assert data[-4:] == b"kept"
