"""Real clients of a disk bank, while the daemon dies and the drive stalls or fills."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

import mtier
from tests.daemon.disks import Drive, disk
from tests.daemon.launchers import refusing
from tests.end_to_end.support import descriptors, leased
from tests.harness import until


@pytest.fixture
def ssd(tmp_path):
    return disk(tmp_path / "ssd", "512MiB")


@pytest.fixture
def drive(tmp_path):
    with contextlib.closing(Drive(tmp_path)) as made:
        yield made


@pytest.fixture
def on_drive(drive, start_daemon, start_worker):
    return start_worker(start_daemon(disk(drive.inside / "ssd", "24MiB"), prefix=drive.prefix))


def cached_bytes(pid):
    """Of the process's segments, in the page cache."""
    files = [link for link in Path(f"/proc/{pid}/fd").iterdir() if "/ssd/" in os.readlink(link)]
    assert files
    printed = subprocess.check_output(["fincore", "--bytes", "--noheadings", "-o", "RES", *files])
    return sum(map(int, printed.split()))


@pytest.mark.parametrize("prefix", [(), refusing("O_DIRECT")], ids=["direct", "buffered"])
def test_tensors_outlive_the_daemon_and_stay_out_of_the_page_cache(
    start_daemon, start_worker, ssd, prefix
):
    daemon = start_daemon(ssd, prefix=prefix)
    worker = start_worker(daemon)
    worker.run("mtier.reserve(20 * MIB); held = store(5, 3 * MIB + 8)")
    daemon.stop(signal.SIGKILL)
    assert worker.run("whole(held) and whole(store(1, 4104))")
    daemon.start()
    assert worker.run("whole(store(1, 40 * MIB)) and whole(held)")
    assert cached_bytes(worker.pid) == 0


def test_ten_thousand_tensors_need_no_more_descriptors_than_a_few(start_daemon, start_worker, ssd):
    worker = start_worker(start_daemon(ssd))
    worker.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    worker.run("held = store(10, KIB)")
    before = descriptors(worker.pid)
    assert worker.run("""
        tensors = [pattern(KIB, i) for i in range(10_000)]
        held = [mtier.offload(tensor, non_blocking=True) for tensor in tensors]
        all(map(torch.equal, mtier.prefetch_many(held), tensors))
    """)
    assert descriptors(worker.pid) <= before + 2


def test_forks_under_load_harm_nobody_and_hold_no_room(start_daemon, start_worker, ssd):
    daemon = start_daemon(ssd)
    worker = start_worker(daemon)
    ended, idle = worker.run("""
        import signal, threading
        from concurrent.futures import ThreadPoolExecutor

        held, done = store(4, MIB), threading.Event()

        def transfer():
            while not done.is_set():
                assert whole(store(1, 9 * MIB))

        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(transfer)
            uses = [lambda: whole(store(1, MIB)), held.copy] * 25
            ended = [succeeds(in_child(use)) for use in uses]
            done.set()
        all(ended) and not load.result() and whole(held), in_child(signal.pause)
    """)
    try:
        assert ended
        worker.kill()
        until(lambda: leased(daemon) == 0, "the parent's room to be free")
    finally:
        os.kill(idle, signal.SIGKILL)


def test_a_copy_held_past_its_time_out_lands_on_no_other_tensor(drive, on_drive):
    on_drive.run("held = store(2, MIB); mtier.reserve(8 * MIB)")
    with drive.frozen():
        on_drive.run("late = mtier.offload(pattern(MIB, 99), non_blocking=True)")
        with pytest.raises(mtier.MTierTimeoutError):
            on_drive.run("late.wait(timeout=0.01)")
        on_drive.run("""
            late.free()
            more = [mtier.offload(pattern(64 * KIB, i), non_blocking=True) for i in range(20)]
        """)
    assert on_drive.run("whole(held) and whole(more)")


def test_ctrl_c_interrupts_a_wait_for_the_drive(drive, on_drive):
    on_drive.run("held = store(1, MIB)")
    with drive.frozen():
        assert on_drive.run("""
            import signal, threading

            def interrupt():
                until(lambda: mtier._library.native.transfers_under_way())
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

            until(lambda: not mtier._library.native.transfers_under_way())
            threading.Thread(target=interrupt).start()
            try:
                store(1, MIB)
            except KeyboardInterrupt:
                interrupted = True
            interrupted
        """)
    assert on_drive.run("whole(held) and whole(store(3, MIB))")


def test_a_full_drive_refuses_new_room_and_honours_what_it_granted(drive, on_drive):
    on_drive.run("held = store(1, MIB)")
    ballast = drive.fill_up()
    assert on_drive.run("whole(store(1, MIB))")
    with pytest.raises(mtier.MTierOutOfMemoryError):
        on_drive.run("source = pattern(16 * MIB, 0); mtier.offload(source)")
    ballast.unlink()
    assert on_drive.run("whole([mtier.offload(source)]) and whole(held)")


@pytest.mark.parametrize(
    "tuning", [{"MTIER_STAGING": "4KiB"}, {"MTIER_STAGING": " 1 g", "MTIER_IO_THREADS": "1"}]
)
def test_tuning_changes_only_speed(start_daemon, start_worker, ssd, tuning):
    assert start_worker(start_daemon(ssd), **tuning).run("whole(store(3, MIB + 8))")


@pytest.mark.parametrize("variable", ["MTIER_STAGING", "MTIER_IO_THREADS"])
def test_bad_tuning_is_named(start_daemon, start_worker, ssd, variable):
    with pytest.raises(mtier.MTierInvalidArgumentError, match=f'{variable} is "0". Give'):
        start_worker(start_daemon(ssd), **{variable: "0"}).run("mtier.connect()")
