"""The daemon's socket files, and its life at the descriptor limit."""

import os
import resource
import signal
import socket
import stat
from pathlib import Path

import pytest

from tests.daemon.launchers import refusing
from tests.daemon.wire import Code, assert_fails, open_descriptors, refused, run_mtierd
from tests.harness import KIB, MIB, PATIENCE, Daemon, until

BANK = "kind=host,size=16MiB,reserve=0"


@pytest.mark.parametrize("lock", ["kept", "cleaned away"])
def test_a_second_daemon_refuses_and_the_first_is_unharmed(daemon, connect, lock):
    if lock == "cleaned away":
        os.unlink(f"{daemon.socket}.lock")
    assert_fails(run_mtierd("--socket", daemon.socket), "another", "is serving", "--socket")
    client = connect(daemon)
    assert client.call("GetStatus").pid == daemon.pid
    assert client.lease(1, MIB).size_bytes == MIB


def test_what_else_is_at_the_path_is_left_alone(tmp_path):
    file, served = tmp_path / "file", tmp_path / "served"
    file.write_text("mine")
    assert_fails(run_mtierd("--socket", file), "not a socket")
    assert file.read_text() == "mine"
    assert_fails(run_mtierd("--socket", file / "m.sock"), "Not a directory", "--socket")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(served))
        other.listen()
        assert_fails(run_mtierd("--socket", served), "another process is serving")
    assert sorted(tmp_path.iterdir()) == [file, served]


def test_a_killed_daemons_sockets_are_taken_over_and_a_stopped_one_leaves_none(daemon, connect):
    def files():
        return {path.suffix for path in Path(daemon.socket).parent.iterdir()} - {".log"}

    daemon.stop(signal.SIGKILL)
    assert files() == {".sock", ".fd", ".lock"}
    daemon.start()
    client = connect(daemon)
    assert client.lease(1, MIB).size_bytes == MIB
    client.release(1)  # or the lock file would stay, to tell the next daemon of it
    assert daemon.stop() == 0
    assert not files()


def test_a_path_too_long_for_a_socket_address_is_served(tmp_path, cleanup, connect):
    directory = tmp_path / ("d" * 200)
    directory.mkdir()
    cleanup.callback(Daemon(directory / ("s" * 80), [BANK]).stop)
    (tmp_path / "g").symlink_to(directory / ("s" * 80))
    (tmp_path / "g.fd").symlink_to(directory / ("s" * 80 + ".fd"))
    assert connect(tmp_path / "g").lease(1, MIB).size_bytes == MIB


def test_a_socket_has_its_mode_from_the_moment_it_exists(start_daemon, tmp_path):
    with pytest.raises(AssertionError, match="cannot listen"):
        start_daemon(BANK, prefix=refusing("chmod"))
    assert stat.S_IMODE((tmp_path / "d0.sock.fd").stat().st_mode) == 0o660


@pytest.mark.parametrize(("flags", "mode"), [((), 0o660), (("--socket-mode", "0606"), 0o606)])
def test_both_sockets_have_the_mode_whatever_the_umask(start_daemon, flags, mode):
    prefix = ["sh", "-c", 'umask 077 && exec "$@"', "sh"]
    daemon = start_daemon(BANK, flags=flags, prefix=prefix)
    for path in (daemon.socket, f"{daemon.socket}.fd"):
        assert stat.S_IMODE(os.stat(path).st_mode) == mode


def limit_files(daemon, count):
    _, hard = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (count, hard))


def test_newcomers_cannot_take_the_descriptors_that_clients_need(daemon, connect, side, cleanup):
    client = connect(daemon)
    client.bank()
    before = open_descriptors(daemon)
    limit_files(daemon, 100)
    for _ in range(120):
        last = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        last.settimeout(PATIENCE)
        last.connect(daemon.socket)
    assert last.recv(1) == b""
    assert open_descriptors(daemon) > before
    side(daemon).expect_refusal(Code.UNAVAILABLE, "100 open files", "LimitNOFILE")
    assert client.lease(1, MIB).size_bytes == MIB


def test_out_of_descriptors_it_names_the_limit_and_recovers(daemon, connect, side):
    client = connect(daemon)
    client.bank()
    limit_files(daemon, 80)
    with refused(Code.RESOURCE_EXHAUSTED, "mtierd", "80 open files", "LimitNOFILE"):
        for lease in range(1, 80):
            client.lease(lease, 4 * KIB)
    limit_files(daemon, open_descriptors(daemon))
    side(daemon).expect_refusal(Code.UNAVAILABLE, "open files")
    limit_files(daemon, 80)
    client.release(*range(1, 80))
    client.await_leased(0)
    assert connect(daemon).lease(1, MIB).size_bytes == MIB


def test_a_connection_that_cannot_be_accepted_does_not_make_it_spin(daemon, connect, side):
    def sleeps():
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    def asleep():
        return Path(f"/proc/{daemon.pid}/stat").read_text().split()[2] == "S"

    client = connect(daemon)
    client.bank()
    limit_files(daemon, 3)
    until(asleep)
    before = sleeps()
    waiting = side(daemon)
    # A loop that spins on the queued connection never sleeps again.
    until(lambda: sleeps() > before and asleep(), "the event loop to sleep")
    assert client.bank().name == "ram"
    limit_files(daemon, 1024)
    assert connect(daemon).lease(1, MIB).size_bytes == MIB
    waiting.hello()
    waiting.expect("welcome")
