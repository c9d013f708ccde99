"""Several processes on one daemon: sharing its banks, dying, and getting out of the way."""

import os
import signal

import pytest

import mtier
from tests.daemon.wire import thread_statuses
from tests.end_to_end.support import descriptors, leased, listing
from tests.harness import MIB, until

BANK = "name=ram,kind=host,size=100MiB,reserve=0"


def test_each_gets_its_own_tensors_back_and_mtierctl_shows_who_holds_what(
    start_daemon, start_worker
):
    daemon = start_daemon("name=ram,kind=host,size=256MiB")
    workers = {n: start_worker(daemon, MTIER_JOB=f"job-{n}") for n in (1, 2, 3, 4)}
    for n, worker in workers.items():
        worker.send(f"""
            for round in range(20):
                held = store({n}, 2 * MIB, seed={n * 1000} + round)
                assert whole(held, seed={n * 1000} + round)
        """)
    for worker in workers.values():
        worker.receive()
    clients = {client["job"]: client for client in listing(daemon, "clients")}
    assert len(clients) == 4
    for n, worker in workers.items():
        client = clients[f"job-{n}"]
        assert (client["pid"], client["uid"]) == (worker.pid, os.getuid())
        assert client["leased_bytes"] >= client["active_bytes"] == n * 2 * MIB
    assert leased(daemon) == sum(client["leased_bytes"] for client in clients.values())


def test_killed_client_makes_way_at_once_twenty_times(start_daemon, start_worker):
    daemon = start_daemon(BANK)
    first = start_worker(daemon)
    first.run("len(store(1, MIB))")
    first.kill()
    until(lambda: not listing(daemon, "clients"))

    def own_threads():
        # gRPC's executor grows to two threads a core on a busy machine, and never shrinks.
        return sum(status["Name"] != "default-executo" for status in thread_statuses(daemon))

    before = descriptors(daemon.pid), own_threads()
    moments = [
        "import threading; threading.Thread(target=store, args=(1, 80 * MIB)).start()",
        "held = mtier.allocate(80 * MIB, torch.uint8)",
        "held = mtier.offload(pattern(80 * MIB, 0), non_blocking=True)",
    ]
    for turn in range(20):
        doomed, heir = start_worker(daemon), start_worker(daemon)
        assert heir.run("tensor = pattern(80 * MIB, 1); mtier.is_available()")
        doomed.run(f"mtier.connect(); {moments[turn % 3]}")
        doomed.kill()
        assert heir.run("torch.equal(mtier.offload(tensor).prefetch(), tensor)")
        heir.kill()
    until(lambda: leased(daemon) == 0)
    until(lambda: descriptors(daemon.pid) <= before[0], "the daemon's descriptors to close")
    # gRPC keeps a spare thread or two for each call that once ran at the same time.
    until(lambda: own_threads() <= before[1] + 2, "the daemon's threads to end")


def test_idle_client_gives_up_its_cache_and_not_its_data(start_daemon, start_worker):
    daemon = start_daemon(BANK)
    idle, needy = start_worker(daemon), start_worker(daemon)
    idle.run("kept = store(1, 8 * MIB); len(store(11, 8 * MIB))")
    assert leased(daemon) >= 96 * MIB
    assert needy.run("whole(store(1, 80 * MIB))")
    assert idle.run("whole(kept)")


def test_new_segment_holds_nothing_of_its_last_owner(start_daemon, start_worker):
    daemon = start_daemon("kind=host,size=16MiB")
    start_worker(daemon).run("len(store(1, 16 * MIB))")
    assert start_worker(daemon).run("not mtier.allocate(16 * MIB, torch.uint8).prefetch().any()")


def test_stopped_client_keeps_its_data_and_is_named_to_those_refused(start_daemon, start_worker):
    daemon = start_daemon(BANK)
    stopped, needy = start_worker(daemon, MTIER_JOB="sleeper"), start_worker(daemon)
    stopped.run("held = store(1, 80 * MIB)")
    stopped.signal(signal.SIGSTOP)
    with pytest.raises(mtier.MTierOutOfMemoryError, match=f'pid {stopped.pid} "sleeper"'):
        needy.run("len(store(1, 80 * MIB))")
    stopped.signal(signal.SIGCONT)
    assert stopped.run("whole(held)")


def test_small_calls_go_on_while_a_large_client_dies(start_daemon, start_worker):
    daemon = start_daemon("kind=host,size=3GiB,reserve=0")
    large, small = start_worker(daemon), start_worker(daemon)
    large.run("held = mtier.allocate(2048 * MIB, torch.uint8)")
    small.run("held = store(4, 4 * KIB)")
    large.kill()
    assert small.run("until(lambda: whole(held) and mtier.banks()[0].leased_bytes < 1024 * MIB)")


def test_descriptors_do_not_grow_with_tensors_and_their_limit_is_named(start_daemon, start_worker):
    daemon = start_daemon("kind=host,size=256MiB,reserve=0")
    worker = start_worker(daemon)
    worker.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    worker.run("held = store(10, KIB)")
    before = descriptors(worker.pid), descriptors(daemon.pid)
    assert worker.run("held = store(10_000, KIB); whole(held)")
    assert (descriptors(worker.pid), descriptors(daemon.pid)) == before

    worker.run("""
        spare = []
        try:
            while True:
                spare.append(os.dup(0))
        except OSError:
            pass
    """)
    holding = leased(daemon)
    for code in ("mtier.connect()", "len(store(1, 64 * MIB))"):
        with pytest.raises(mtier.MTierError, match="limit of 128 open files"):
            worker.run(code)
    until(lambda: leased(daemon) == holding, "the lease that could not be received to end")
    assert worker.run("list(map(os.close, spare)); whole(held) and whole(store(1, 64 * MIB))")
