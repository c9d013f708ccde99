"""A daemon that is started again by hand, under running jobs."""

import signal

import pytest

import mtier
from tests.daemon.wire import Code, refused, run_mtierd
from tests.end_to_end.support import leased, listing
from tests.harness import FAKE_CUDA, MIB, on_fake_driver, until
from tests.production.support import banks, host, readers, toml

HOST = 2


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_idle_job_is_counted_again_and_its_frees_count(
    start_daemon, start_worker, tmp_path, how
):
    daemon = start_daemon(host("ram"), f"name=ssd,kind=disk,size=64MiB,path={tmp_path}/ssd")
    worker = start_worker(daemon, MTIER_JOB="job")
    worker.run("held = store(3, 9 * MIB); on_disk = store(2, MIB, bank_id='ssd')")
    before = listing(daemon, "clients")[0]
    for _ in range(2):
        daemon.stop(how)
        daemon.start()
        until(lambda: leased(daemon) == before["leased_bytes"])
    (after,) = listing(daemon, "clients")
    assert all(after[key] == before[key] for key in ("pid", "job", "leased_bytes", "active_bytes"))
    assert worker.run("whole(held) and whole(on_disk)")
    worker.run("del held; mtier.memory.clear_cache()")
    until(lambda: banks(daemon)["ram"]["leased_bytes"] == 0)
    worker.kill()
    until(lambda: leased(daemon) == 0)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_newcomer_is_not_given_what_a_running_job_holds(start_daemon, start_worker, connect, how):
    daemon = start_daemon(host("ram", "64MiB"))
    start_worker(daemon).run("held = store(1, 48 * MIB)")
    daemon.stop(how)
    assert run_mtierd("--socket", daemon.socket, "--bank", host("ram", "1000TiB")).returncode == 1
    daemon.start()
    with refused(Code.RESOURCE_EXHAUSTED):
        connect(daemon).lease(1, 48 * MIB)


def test_a_stopped_job_declares_late_and_the_bank_then_grants_nothing(start_daemon, start_worker):
    daemon = start_daemon(host("ram", "64MiB"))
    sleeper, newcomer = start_worker(daemon), start_worker(daemon)
    sleeper.run("held = store(1, 48 * MIB)")
    sleeper.signal(signal.SIGSTOP)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    newcomer.run("held = store(1, 48 * MIB, seed=5)")
    sleeper.signal(signal.SIGCONT)
    until(lambda: leased(daemon) == 96 * MIB)
    with pytest.raises(mtier.MTierOutOfMemoryError):
        newcomer.run("len(store(1, MIB))")
    assert sleeper.run("whole(held)")
    assert newcomer.run("whole(held, seed=5)")


@pytest.mark.parametrize(
    "call",
    [
        "whole(store(1, 64 * MIB))",
        "len(mtier.banks()) == 1",
        "mtier.publish('w', {'x': torch.ones(3)}) or mtier.attach('w')['x'].sum().item() == 3",
        "succeeds(in_child(lambda: whole(store(1, MIB))))",
    ],
)
def test_a_call_waits_for_the_next_daemon(start_daemon, start_worker, call):
    daemon = start_daemon(host("ram"))
    worker = start_worker(daemon)
    worker.run("held = store(1, MIB)")
    daemon.stop(signal.SIGKILL)
    assert not worker.run("mtier.is_available()")
    worker.send(call)
    daemon.start()
    assert worker.receive()


def test_a_lease_in_progress_is_asked_for_again(start_daemon, start_worker):
    daemon = start_daemon(host("ram"))
    worker = start_worker(daemon)
    worker.run("held = store(1, MIB)")
    daemon.process.send_signal(signal.SIGSTOP)
    worker.run("""
        import concurrent.futures
        later = concurrent.futures.ThreadPoolExecutor().submit(store, 1, 64 * MIB)
        until(later.running)
    """)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert worker.run("whole(later.result()) and whole(held)")
    until(lambda: leased(daemon) == worker.run("mtier.memory.stats().leased_memory"))


def test_a_share_that_a_restart_interrupts_is_written_again(start_daemon, start_worker):
    daemon = start_daemon(host("ram"))
    worker = start_worker(daemon)
    worker.run("""
        import threading
        written, restarted = threading.Event(), threading.Event()
        plain = mtier._manifest.to_record

        def held_up(manifest):
            written.set()
            restarted.wait()
            return plain(manifest)

        mtier._manifest.to_record = held_up
        publisher = threading.Thread(target=mtier.publish, args=("w", {"x": pattern(MIB, 1)}))
        publisher.start()
        written.wait()
    """)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    worker.run("restarted.set(); publisher.join()")
    assert worker.run("torch.equal(mtier.attach('w')['x'], pattern(MIB, 1))")
    until(lambda: leased(daemon) == MIB)


def test_cached_room_behind_a_full_bank_needs_no_daemon(start_daemon, start_worker):
    daemon = start_daemon(host("ram", "4MiB", ",overflow=more"), host("more"))
    worker = start_worker(daemon, MTIER_TIMEOUT="3600")
    worker.run("held = store(1, 4 * MIB); mtier.reserve(32 * MIB, 'more')")
    daemon.stop()
    assert worker.run("later = store(4, 4 * MIB); whole(later) and later[0].bank_id == 1")


def test_readers_of_a_lost_share_keep_it_and_count_once(start_daemon, start_worker):
    daemon = start_daemon(host("ram"))
    first, second = start_worker(daemon), start_worker(daemon)
    first.run("mtier.publish('w', {'x': pattern(8 * MIB, 1)})")
    for worker in (first, second):
        worker.run("view = mtier.attach('w')['x']")
    daemon.stop(signal.SIGKILL)
    daemon.start()
    for worker in (first, second):
        assert worker.run("mtier.shares() == [] and torch.equal(view, pattern(8 * MIB, 1))")
    assert leased(daemon) == 8 * MIB
    first.run("del view")
    assert leased(daemon) == 8 * MIB
    second.run("del view")
    until(lambda: leased(daemon) == 0)


def test_readers_of_a_disk_share_hold_it_again(start_daemon, start_worker, tmp_path):
    daemon = start_daemon(f"name=ssd,kind=disk,size=64MiB,path={tmp_path}/ssd")
    worker = start_worker(daemon)
    worker.run("mtier.publish('w', {'x': pattern(MIB, 1)}); state = mtier.attach('w')")
    size = leased(daemon)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    until(lambda: readers(daemon) == {"w": 1})
    worker.run("mtier.unpublish('w')")
    assert leased(daemon) == size
    assert worker.run("torch.equal(state['x'], pattern(MIB, 1))")
    worker.run("del state")
    until(lambda: leased(daemon) == 0)


def test_banks_removed_shrunk_and_renumbered_take_nobodys_data(
    start_daemon, start_worker, tmp_path
):
    config = tmp_path / "mtierd.toml"
    config.write_text(toml(host("gone"), host("shrunk"), host("moved")))
    daemon = start_daemon(flags=["--config", config])
    worker = start_worker(daemon)
    worker.run("held = [store(1, 32 * MIB, bank_id=bank) for bank in range(3)]")
    daemon.stop()
    config.write_text(toml(host("moved"), host("shrunk", "8MiB")))
    daemon.start()
    until(lambda: [bank["leased_bytes"] for bank in banks(daemon).values()] == [32 * MIB] * 2)
    assert worker.run("all(map(whole, held))")
    with pytest.raises(mtier.MTierOutOfMemoryError):
        worker.run("len(store(1, MIB, bank_id='shrunk'))")
    # The daemon's request for caches reaches the bank under its new number.
    worker.run("del held[2]")
    assert start_worker(daemon).run("whole(store(1, 256 * MIB, bank_id='moved'))")
    assert worker.run("all(map(whole, held))")


def test_a_gpu_banks_leases_are_counted_again_unless_they_ended_with_it(start_daemon, start_worker):
    fake = on_fake_driver()
    daemon = start_daemon(
        "name=hbm,kind=gpu,size=64MiB", "name=ipc,kind=gpu,size=64MiB,handle=ipc", env=fake
    )
    worker = start_worker(daemon)
    worker.run(f"ctypes.CDLL('{FAKE_CUDA}').cuInit(0)")
    worker.run("held = store(1, 8 * MIB, bank_id='hbm'); mtier.reserve(MIB, 'ipc')")
    daemon.stop(signal.SIGKILL)
    daemon.start()
    until(lambda: leased(daemon) == banks(daemon)["hbm"]["leased_bytes"] == 8 * MIB)
    assert worker.run("whole(held)")


def test_declarations_are_idempotent_and_those_that_make_no_sense_are_ignored(
    start_daemon, connect
):
    client = connect(start_daemon(host("ram", "16MiB")))
    good = {"lease_id": 1, "bank": "RAM", "kind": HOST, "size_bytes": MIB}
    changes = ({"bank": "none"}, {"kind": 3}, {"size_bytes": 0}, {"size_bytes": 1 << 62})
    bad = [{**good, "lease_id": 2, **change} for change in (*changes, {"lease_id": 0})]
    for _ in range(2):
        client.call("Declare", declarations=[good, good, *bad])
    assert client.bank().leased_bytes == MIB
    with refused(Code.UNAVAILABLE, "restarted"):
        client.call("Publish", lease_id=1, name=b"w")
    with refused(Code.INVALID_ARGUMENT, "256"):
        client.call("Declare", declarations=[good] * 257)
    client.release(1)
    client.await_leased(0)
