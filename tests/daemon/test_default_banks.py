"""With no bank configured: host memory, overflowing to files in the cache directory."""

import os
import signal

import pytest

from tests.daemon.disks import HANDLES, fetch, names_in, publish
from tests.daemon.launchers import refusing
from tests.daemon.wire import run_mtierd
from tests.harness import MIB


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "mtier"


def test_host_overflows_to_a_quarter_of_the_caches_file_system(start_daemon, connect, cache):
    client = connect(start_daemon())
    host, disk = client.call("ListBanks").banks
    assert (host.name, disk.name, host.overflow_bank_id) == ("host", "disk", 1)
    system = os.statvfs(cache)
    assert disk.capacity_bytes == pytest.approx(system.f_blocks * system.f_frsize / 4, abs=MIB)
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
def test_temporary_daemons_leave_nothing_however_they_end(start_daemon, connect, cache, prefix):
    daemons = [start_daemon(flags=["--temporary"], prefix=prefix) for _ in range(2)]
    for daemon in daemons:
        client = connect(daemon)
        publish(client, "w", b"old", bank_id=1)
        publish(client, "w", b"new", bank_id=1, replace=True)
        assert fetch(client, "w") == b"new"
        daemon.stop(signal.SIGKILL)
    assert not names_in(cache)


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
