"""With no bank configured: host memory, overflowing to files in the cache directory."""

import os
import signal

import pytest

from tests.daemon.disks import HANDLES, disk, fetch, file_name, names_in, publish
from tests.daemon.launchers import refusing
from tests.daemon.wire import SCRATCH, Code, refused, run_mtierd
from tests.harness import MIB, Daemon

TEMPORARY = ["--temporary"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "mtier"


def test_host_overflows_to_a_quarter_of_the_caches_file_system(start_daemon, connect, cache):
    client = connect(start_daemon())
    host, files = client.call("ListBanks").banks
    assert (host.name, files.name, host.overflow_bank_id) == ("host", "disk", 1)
    system = os.statvfs(cache)
    assert files.capacity_bytes == pytest.approx(system.f_blocks * system.f_frsize / 4, abs=MIB)
    client.call("Resize", bank="host", size="1MiB")
    assert client.ask(1, 2 * MIB, **HANDLES).result().bank_id == 1


def test_each_socket_finds_its_own_shares_and_leaves_no_empty_directory(
    start_daemon, connect, cache
):
    daemons = {b"one": start_daemon(), b"two": start_daemon()}
    for data, daemon in daemons.items():
        publish(connect(daemon), "w", data, bank_id=1)
    for (data, daemon), how in zip(daemons.items(), [signal.SIGTERM, signal.SIGKILL]):
        daemon.stop(how)
        daemon.start()
        client = connect(daemon)
        assert fetch(client, "w") == data
        client.unpublish("w")
        daemon.stop()
    assert not names_in(cache)


@pytest.mark.parametrize("prefix", [[], refusing("O_TMPFILE")], ids=["unnamed", "named"])
def test_one_temporary_daemon_at_a_time_keeps_what_was_asked_for_on_disk(
    start_daemon, connect, cache, prefix
):
    daemons = [start_daemon(flags=TEMPORARY, prefix=prefix) for _ in range(2)]
    first, second = map(connect, daemons)
    publish(first, "w", b"kept", bank_id=1)
    with refused(Code.FAILED_PRECONDITION, "another run", str(cache), "keep=False"):
        publish(second, "other", b"brief", bank_id=1)
    second.call("Publish", lease_id=SCRATCH, name=b"other", transient=True)
    assert fetch(second, "other") == b"brief"
    for daemon in daemons:
        daemon.stop(signal.SIGKILL)
    assert names_in(cache) == [file_name("w")]
    assert fetch(connect(start_daemon(flags=TEMPORARY, prefix=prefix)), "w") == b"kept"


def test_a_temporary_daemon_says_when_another_has_the_shares(start_daemon, connect, cache):
    publish(connect(start_daemon(flags=TEMPORARY)), "w", b"kept", bank_id=1)
    second = start_daemon(flags=TEMPORARY)
    assert "another run" in second.log()
    with refused(Code.NOT_FOUND, "another run", str(cache)):
        fetch(connect(second), "w")


def test_a_temporary_daemon_overwrites_no_share_that_it_has_not_seen(start_daemon, connect, cache):
    long, short = start_daemon(flags=TEMPORARY), start_daemon(flags=TEMPORARY)
    publish(connect(short), "w", b"first", bank_id=1)
    short.stop()
    client = connect(long)
    with refused(Code.ALREADY_EXISTS, "another run"):
        publish(client, "w", b"second", bank_id=1, replace=True)
    client.call("Publish", lease_id=SCRATCH, name=b"x")
    long.stop()
    client = connect(start_daemon(flags=TEMPORARY))
    assert (fetch(client, "w"), fetch(client, "x")) == (b"first", b"second")


@pytest.mark.parametrize("flags", [[], TEMPORARY], ids=["standing", "temporary"])
def test_its_shares_stay_in_reach_when_banks_are_listed(connect, cache, tmp_path, flags):
    def restart(*banks):
        return Daemon(tmp_path / "one.sock", banks, flags=flags)

    daemon = restart()
    publish(connect(daemon), "w", b"kept", bank_id=1)
    daemon.stop()
    own = disk(tmp_path / "own", name="disk")
    daemon = restart(own)
    client = connect(daemon)
    assert [bank.state for bank in client.call("ListBanks").banks] == ["ready", "retired"]
    assert f'shares in "{cache}' in daemon.log()
    assert fetch(client, "w") == b"kept"
    publish(client, "w", b"moved", replace=True)
    daemon.stop()
    daemon = restart(own)
    client = connect(daemon)
    assert (len(client.call("ListBanks").banks), fetch(client, "w")) == (1, b"moved")
    daemon.stop()


def test_a_listed_bank_may_have_its_directory(start_daemon, connect, cache):
    daemon = start_daemon(flags=TEMPORARY)
    publish(connect(daemon), "w", b"kept", bank_id=1)
    daemon.stop()
    client = connect(start_daemon(disk(f"{cache}/"), flags=TEMPORARY))
    assert (len(client.call("ListBanks").banks), fetch(client, "w")) == (1, b"kept")


def test_the_cache_is_the_units_or_the_xdg_one_or_in_the_home(tmp_path):
    def checked(**env):
        return run_mtierd("--check", env={"HOME": f"{tmp_path}/home", **env}).stdout

    assert f"in {tmp_path}/unit/" in checked(CACHE_DIRECTORY=f"{tmp_path}/unit:/other")
    assert f"in {tmp_path}/a,b/mtier/" in checked(XDG_CACHE_HOME=f"{tmp_path}/a,b")
    assert f"in {tmp_path}/home/.cache/mtier/" in checked(XDG_CACHE_HOME="relative")
    assert "nor HOME is set" in checked(XDG_CACHE_HOME="", HOME="")
    assert not names_in(tmp_path)


def assert_host_alone(client, words):
    (host,) = client.call("ListBanks").banks
    assert not host.HasField("overflow_bank_id")
    assert [text for text in host.fallbacks if "no disk bank" in text and words in text]


def test_with_no_cache_there_is_host_alone(start_daemon, connect, cache):
    cache.parent.touch()
    assert_host_alone(connect(start_daemon()), "not a directory")


def test_with_no_room_for_the_cache_there_is_host_alone(drive, start_daemon, connect):
    drive.fill_up()
    daemon = start_daemon(env={"XDG_CACHE_HOME": str(drive.inside)}, prefix=drive.prefix)
    assert_host_alone(connect(daemon), "No space left")
