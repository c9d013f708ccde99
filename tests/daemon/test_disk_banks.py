"""Disk banks: their directory, a file system that is small or full, and what it may refuse."""

import fcntl
import os
import signal
import stat

import pytest

from tests.daemon.disks import (
    HANDLES,
    PAGE,
    disk,
    fetch,
    file_name,
    fill,
    lease,
    names_in,
    publish,
    read,
    write,
)
from tests.daemon.launchers import refusing
from tests.daemon.wire import Code, assert_fails, refused, run_mtierd
from tests.harness import MIB, until

on_either = pytest.mark.parametrize("drive", ["ext4", "tmpfs"], indirect=True)


def is_direct(file):
    return bool(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT)


def test_a_lease_is_an_allocated_file_with_no_name(drive, start_daemon, connect):
    client = connect(start_daemon(disk(drive.inside / "new"), prefix=drive.prefix))
    assert stat.S_IMODE((drive.path / "new").stat().st_mode) == 0o700
    free = drive.free_bytes()
    with lease(client, 1, MIB + 1) as file:
        assert os.fstat(file.fileno()).st_size == MIB + PAGE
        assert drive.free_bytes() <= free - MIB - PAGE
        assert is_direct(file)
    assert not names_in(drive.path / "new")
    assert not [text for text in client.bank().fallbacks if "refused" in text]
    client.release(1)
    client.await_leased(0)
    assert drive.free_bytes() == free


def test_a_client_keeps_its_data_when_the_daemon_dies(start_daemon, connect, tmp_path):
    daemon = start_daemon(disk(tmp_path / "ssd"))
    with lease(connect(daemon), 1, PAGE) as file:
        write(file, b"mine")
        daemon.stop(signal.SIGKILL)
        daemon.start()
        fill(connect(daemon), 1, b"else")
        assert read(file) == b"mine"


@pytest.mark.parametrize("prefix", [[], refusing("O_TMPFILE")], ids=["unnamed", "named"])
def test_kills_in_mid_write_leave_nothing_and_touch_nothing(drive, start_daemon, connect, prefix):
    others = ["mtier-notes.partial", "mine.share", "notes.txt"]
    for name in others:
        (drive.path / name).write_text(name)
    before, free = names_in(drive.path), drive.free_bytes()
    daemon = start_daemon(disk(drive.inside), prefix=[*drive.prefix, *prefix])
    for _ in range(10):
        with lease(connect(daemon), 1, 8 * MIB) as file:
            write(file, b"half" * MIB)
            daemon.stop(signal.SIGKILL)
        daemon.start()
    assert (names_in(drive.path), drive.free_bytes()) == (before, free)
    assert [(drive.path / name).read_text() for name in others] == others


@pytest.mark.parametrize("drive", ["tmpfs"], indirect=True)
def test_the_size_is_measured_against_the_file_system(drive, start_daemon, connect, tmp_path):
    flags = ["--socket", tmp_path / "m.sock", "--bank", disk(drive.inside, "33MiB")]
    assert_fails(run_mtierd(*flags, prefix=drive.prefix), "33.0 MiB", "32.0 MiB", "file system")
    client = connect(start_daemon(disk(drive.inside, "50%"), prefix=drive.prefix))
    assert client.bank().capacity_bytes == 16 * MIB
    assert "tmpfs" in client.bank().detail
    with refused(Code.INVALID_ARGUMENT, "1.0 GiB", "32.0 MiB"):
        client.call("Resize", bank="ssd", size="1GiB")


@on_either
def test_a_full_drive_is_one_error_and_then_has_room(drive, start_daemon, connect):
    daemon = start_daemon(disk(drive.inside), prefix=drive.prefix)
    client = connect(daemon)
    with lease(client, 1, MIB) as earlier:
        ballast = drive.fill_up()
        log = daemon.log()
        asking = client.ask(2, MIB, **HANDLES)
        client.answer()
        with refused(Code.RESOURCE_EXHAUSTED, str(drive.inside), "is full", "1.0 MiB"):
            asking.result()
        assert (client.bank().leased_bytes, client.bank().available_bytes) == (MIB, 0)
        write(earlier, b"real" * (MIB // 4))
    with refused(Code.RESOURCE_EXHAUSTED, "cannot store the share"):
        client.call("Publish", lease_id=1, name=b"w")
    assert daemon.log() == log
    assert not client.shares()

    ballast.unlink()
    fill(client, 2, b"room", MIB)
    client.call("Publish", lease_id=1, name=b"w")
    assert fetch(client, "w") == b"real" * (MIB // 4)


@on_either
def test_it_starts_on_a_full_drive_and_serves_its_shares(drive, start_daemon, connect):
    daemon = start_daemon(disk(drive.inside), prefix=drive.prefix)
    publish(connect(daemon), "w", b"kept")
    daemon.stop()
    ballast = drive.fill_up()
    daemon.start()
    client = connect(daemon)
    assert fetch(client, "w") == b"kept"
    ballast.unlink()
    with lease(client, 1, MIB) as file:
        assert os.fstat(file.fileno()).st_blocks * 512 >= MIB


def test_a_limit_on_the_size_of_files_is_an_error(start_daemon, connect, tmp_path):
    client = connect(start_daemon(disk(tmp_path / "ssd"), prefix=["prlimit", f"--fsize={MIB}"]))
    with refused(Code.RESOURCE_EXHAUSTED, "2.0 MiB", "ulimit -f"):
        lease(client, 1, 2 * MIB)
    fill(client, 1, b"fits")


def test_a_second_daemon_is_refused_and_a_check_is_not(start_daemon, connect, tmp_path):
    client = connect(start_daemon(disk(tmp_path / "ssd"), prefix=refusing("O_TMPFILE")))
    fill(client, 1, b"safe")
    second = ["--socket", tmp_path / "other.sock", "--bank", disk(f"{tmp_path}/ssd/")]
    assert_fails(run_mtierd(*second), "another mtierd", f'{tmp_path}/ssd"')
    assert run_mtierd("--check", *second).returncode == 0
    client.call("Publish", lease_id=1, name=b"w")
    assert fetch(client, "w") == b"safe"


def test_a_check_creates_nothing_and_finds_a_wrong_path(tmp_path):
    result = run_mtierd("--check", "--bank", disk(tmp_path / "new"))
    assert f"files in {tmp_path}/new" in result.stdout
    assert not names_in(tmp_path)
    (tmp_path / "file").touch()
    for path, words in [("a/b", "no directory"), ("file", "not a dir"), ("file/a", "not a dir")]:
        for flag in ("--check", "--log-level=info"):
            flags = ["--socket", tmp_path / "m.sock", "--bank", disk(tmp_path / path), flag]
            assert_fails(run_mtierd(*flags), "path", words)
    assert names_in(tmp_path) == ["file"]


def test_a_directory_that_is_removed_is_named(drive, start_daemon, connect):
    client = connect(start_daemon(disk(drive.inside / "ssd"), prefix=drive.prefix))
    (drive.path / "ssd").rmdir()
    with refused(Code.INTERNAL, "has been removed"):
        lease(client, 1, PAGE)


@pytest.mark.parametrize("feature", ["O_DIRECT", "O_TMPFILE", "fallocate", "F_SETLEASE"])
def test_what_is_refused_is_shown_and_done_without(start_daemon, connect, tmp_path, feature):
    directory = tmp_path / "ssd"
    daemon = start_daemon(disk(directory), prefix=refusing(feature))
    client = connect(daemon)
    assert len([text for text in client.bank().fallbacks if f"{feature} is refused" in text]) == 1
    with lease(client, 1, 5 * MIB) as file:
        assert os.fstat(file.fileno()).st_blocks * 512 >= 5 * MIB
        assert feature != "O_DIRECT" or not is_direct(file)
        write(file, b"data")
        with refused(Code.FAILED_PRECONDITION, "still open for writing"):
            client.call("Publish", lease_id=1, name=b"w")
    client.call("Publish", lease_id=1, name=b"w")
    fill(client, 2, b"gone")
    client.release(2)
    until(lambda: names_in(directory) == [file_name("w")], "the lease's file to go")
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert fetch(connect(daemon), "w") == b"data"
