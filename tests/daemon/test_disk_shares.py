"""Shares in a disk bank: what lasts, what goes, and in what order."""

import fcntl
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.daemon.disks import (
    HANDLES,
    PAGE,
    attach,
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
from tests.daemon.wire import Code, open_descriptors, refused
from tests.harness import MIB, until

RAM = "name=ram,kind=host,size=16MiB,reserve=0"


@pytest.fixture
def ssd(tmp_path):
    return tmp_path / "ssd"


@pytest.fixture
def daemon(start_daemon, ssd, tmp_path):
    return start_daemon(disk(ssd), disk(tmp_path / "hdd", name="hdd"), RAM)


def restart(daemon, how=signal.SIGKILL):
    daemon.stop(how)
    daemon.start()
    return daemon


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_share_comes_back_as_it_was(daemon, connect, ssd, how):
    client = connect(daemon)
    before = publish(client, "é $w", b"data" * 2000, manifest=b"\0shapes", is_public=True)
    publish(client, "brief", b"gone", transient=True)
    fill(client, 1, b"never published")
    assert names_in(ssd) == [file_name("é $w")]

    client = connect(restart(daemon, how))
    assert client.shares() == {"é $w": before}
    assert client.bank().leased_bytes == 2 * PAGE
    reply, file = attach(client, 1, "é $w")
    with file:
        assert (reply.manifest, read(file, 2 * PAGE)) == (b"\0shapes", b"data" * 2000)
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    with refused(Code.ALREADY_EXISTS):
        publish(client, "é $w", b"other")


def test_recovered_shares_count_even_past_the_limits(start_daemon, connect, ssd):
    first = start_daemon(disk(ssd))
    publish(connect(first), "w", b"data", 4 * MIB)
    first.stop()
    for spec, words in [
        (disk(ssd, "1MiB"), "shares hold"),
        (f"{disk(ssd)},user_quota=2M", "quota"),
    ]:
        daemon = start_daemon(spec)
        client = connect(daemon)
        assert fetch(client, "w") == b"data"
        with refused(Code.RESOURCE_EXHAUSTED, "4.0 MiB", words):
            lease(client, 1, PAGE)
        daemon.stop()


def test_nothing_is_named_while_a_writer_has_the_file(daemon, connect, ssd):
    client = connect(daemon)
    with lease(client, 1, PAGE) as file:
        # A description that the daemon did not hand out holds none of its locks.
        writer = open(f"/proc/self/fd/{file.fileno()}", "r+b", buffering=0)  # noqa: SIM115
    with writer:
        with refused(Code.FAILED_PRECONDITION, "still open for writing"):
            client.call("Publish", lease_id=1, name=b"w")
        assert not names_in(ssd)
        write(writer, b"late")
        writer.truncate(MIB)
    client.call("Publish", lease_id=1, name=b"w")
    assert fetch(connect(restart(daemon)), "w") == b"late"


def test_readers_keep_a_version_that_is_replaced_or_removed(daemon, connect, ssd):
    client = connect(daemon)
    publish(client, "w", b"one", MIB)
    client = connect(restart(daemon))
    attach(client, 1, "w")[1].close()
    publish(client, "w", b"two", 2 * MIB, replace=True)
    attach(client, 2, "w")[1].close()
    client.unpublish("w")
    assert not names_in(ssd)
    publish(client, "w", b"three", 4 * MIB)
    for hold, data in [(1, b"one"), (2, b"two")]:
        with attach(client, hold, "w")[1] as file:
            assert read(file) == data
    assert client.bank().leased_bytes == 7 * MIB
    client.release(1, 2)
    client.await_leased(4 * MIB)
    assert fetch(connect(restart(daemon)), "w") == b"three"


@pytest.mark.parametrize(
    ("terms", "after"), [({"bank_id": 1}, ["w"]), ({"bank_id": 2}, []), ({"transient": True}, [])]
)
def test_a_version_that_is_replaced_from_elsewhere_is_gone(daemon, connect, ssd, terms, after):
    client = connect(daemon)
    publish(client, "w", b"old")
    publish(client, "w", b"new", replace=True, **terms)
    assert not names_in(ssd)
    assert fetch(client, "w") == b"new"
    assert list(connect(restart(daemon)).shares()) == after


@pytest.mark.parametrize("newer", [0, 1])
def test_of_one_name_in_two_banks_the_newer_wins(daemon, connect, tmp_path, newer):
    older = tmp_path / ("hdd", "ssd")[newer] / file_name("w")
    client = connect(daemon)
    publish(client, "w", b"old", bank_id=1 - newer)
    shutil.copy(older, tmp_path / "saved")
    publish(client, "w", b"new", bank_id=newer, replace=True)
    shutil.copy(tmp_path / "saved", older)
    assert fetch(connect(restart(daemon)), "w") == b"new"
    assert not older.exists()


def test_a_bank_that_was_away_keeps_a_share_whose_name_was_used_again(
    daemon, start_daemon, connect, tmp_path
):
    publish(connect(daemon), "w", b"only copy")
    daemon.stop()
    without = start_daemon(disk(tmp_path / "hdd", name="hdd"))
    publish(connect(without), "w", b"unrelated")
    without.stop()
    daemon.start()
    client = connect(daemon)
    assert fetch(client, "w") == b"unrelated"
    assert 'leaving alone share "w" in bank "ssd"' in daemon.log()
    client.unpublish("w")
    assert fetch(connect(restart(daemon)), "w") == b"only copy"


def test_stored_shares_hold_no_descriptors(daemon, connect):
    client = connect(daemon)
    client.bank()
    descriptors = open_descriptors(daemon)
    for number in range(40):
        publish(client, f"w{number}", b"data")
        fetch(client, f"w{number}")
    until(lambda: open_descriptors(daemon) <= descriptors, "descriptors to close")
    assert len(connect(restart(daemon)).shares()) == 40
    until(lambda: open_descriptors(daemon) <= descriptors, "descriptors to close")


def test_racing_replacements_and_removals_leave_the_disk_as_the_names(daemon, connect, tmp_path):
    racers = [connect(daemon) for _ in range(4)]
    for _ in range(15):
        for bank, racer in enumerate(racers[:3]):
            fill(racer, 1, bytes([bank + 1]), bank_id=bank)
        calls = [
            racer.start("Publish", lease_id=1, name=b"w", replace=True) for racer in racers[:3]
        ]
        removal = racers[3].start("Unpublish", name=b"w")
        assert not any(call.exception() for call in calls)
        assert removal.exception() is None or removal.exception().code() == Code.NOT_FOUND
        banks = [share.bank for share in racers[3].shares().values()]
        for bank in ("ssd", "hdd"):
            assert names_in(tmp_path / bank) == [file_name("w")] * banks.count(bank)
        for share in racers[3].shares().values():
            assert fetch(racers[3], "w") == bytes([share.bank_id + 1])


def test_a_slow_drive_holds_up_nobody_and_outlasts_the_publisher(drive, start_daemon, connect):
    daemon = start_daemon(disk(drive.inside), RAM, prefix=drive.prefix)
    publisher, other = connect(daemon), connect(daemon)
    publish(other, "w", b"old")
    fill(publisher, 1, b"new")
    with drive.frozen():
        call = publisher.start("Publish", lease_id=1, name=b"w", replace=True)
        until(lambda: other.bank().shared_bytes == 2 * PAGE, "the share to be on its way")
        publish(other, "else", b"data", bank_id=1)
        assert list(other.shares()) == ["else", "w"]
        assert not call.done()
        publisher.close()
        until(lambda: other.call("GetStatus").client_count == 1)
    until(lambda: fetch(other, "w") == b"new", "the new version")
    other.await_leased(PAGE)


def test_each_step_that_returned_survives_a_power_cut(drive, start_daemon, connect):
    daemon = start_daemon(disk(drive.inside / "ssd"), RAM, prefix=drive.prefix)

    def after_a_cut(step):
        client = connect(daemon)
        fill(client, 1, b"unnamed", MIB)
        step(client)
        (drive.path / "unsynced").write_text("lost")
        drive.cut_power()
        daemon.stop(signal.SIGKILL)
        drive.remount()
        assert not (drive.path / "unsynced").exists()
        daemon.start()
        client = connect(daemon)
        assert names_in(drive.path / "ssd") == [file_name(name) for name in client.shares()]
        return {name: fetch(client, name) for name in client.shares()}

    one, two = os.urandom(2 * MIB - 1) + b"1", os.urandom(MIB - 1) + b"2"
    assert after_a_cut(lambda client: publish(client, "w", one)) == {"w": one}
    assert after_a_cut(lambda client: publish(client, "w", two, replace=True)) == {"w": two}
    assert after_a_cut(lambda client: client.unpublish("w")) == {}
    assert after_a_cut(lambda client: publish(client, "w", one)) == {"w": one}
    assert after_a_cut(lambda client: publish(client, "w", two, bank_id=1, replace=True)) == {}


def test_a_drive_that_fails_keeps_the_old_version(drive, start_daemon, connect):
    daemon = start_daemon(disk(drive.inside), prefix=drive.prefix)
    client = connect(daemon)
    publish(client, "w", b"old")
    fill(client, 1, b"new")
    drive.cut_power()
    assert client.start("Publish", lease_id=1, name=b"w", replace=True).exception()
    assert client.start("Unpublish", name=b"w").exception()
    assert list(client.shares()) == ["w"]
    client.release(1)
    client.await_leased(PAGE)
    daemon.stop()
    drive.remount()
    daemon.start()
    assert fetch(connect(daemon), "w") == b"old"


def test_a_file_has_a_name_by_the_time_it_is_synced(start_daemon, connect, ssd):
    client = connect(start_daemon(disk(ssd), prefix=refusing("fsync")))
    with refused(Code.DATA_LOSS, "cannot store"):
        publish(client, "w", b"data")
    assert [path.suffix for path in ssd.iterdir()] == [".partial"]
    client.close()
    until(lambda: not names_in(ssd), "the file to go with its lease")


def test_a_name_that_cannot_be_synced_is_taken_back(start_daemon, connect, ssd):
    sound = start_daemon(disk(ssd))
    open_files = Path(f"/proc/{sound.pid}/fd").iterdir()
    (directory,) = (link.name for link in open_files if link.resolve() == ssd)
    publish(connect(sound), "w", b"old")
    sound.stop()

    failing = start_daemon(disk(ssd), prefix=refusing(f"fsync:{directory}"))
    client = connect(failing)
    for lease_id, name in enumerate([b"w", b"fresh"], 1):
        fill(client, lease_id, b"new")
        for words in ("cannot sync", "Publish a new one"):
            with refused(Code.DATA_LOSS, words):
                client.call("Publish", lease_id=lease_id, name=name, replace=True)
    client.release(1, 2)
    client.await_leased(PAGE)
    assert (names_in(ssd), fetch(client, "w")) == ([file_name("w")], b"old")
    failing.stop()

    sound.start()
    client = connect(sound)
    assert (list(client.shares()), fetch(client, "w")) == (["w"], b"old")


def test_a_file_that_changes_under_the_daemon_is_not_served(daemon, connect, ssd):
    client = connect(daemon)
    path = ssd / file_name("w")
    publish(client, "w", b"old")
    old = path.read_bytes()
    publish(client, "w", b"new", replace=True)
    for harm, words in [(lambda: path.write_bytes(old), "changed"), (path.unlink, "removed")]:
        harm()
        with refused(Code.DATA_LOSS, path.name, words):
            client.attach(1, "w", **HANDLES)
    client.unpublish("w")
    client.await_leased(0)
