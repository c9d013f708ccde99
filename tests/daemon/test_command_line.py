"""Flags, --check, and where the socket is by default."""

import os
import re
import socket
import subprocess

from tests.daemon.wire import assert_fails, run_mtierd
from tests.harness import MIB, MTIERD, PATIENCE


def test_check_describes_the_banks_and_creates_nothing(tmp_path):
    result = run_mtierd(
        *("--check", "--socket", tmp_path / "new" / "m.sock"),
        *("--bank", "name=a,kind=host,size=1.5M,overflow=b", "--bank", "name=b,kind=host,size=8M"),
    )
    assert result.returncode == 0, result
    assert re.search(r'bank 0 "a": 1\.5 MiB .*overflows to "b"', result.stdout)
    assert 'bank 1 "b": 8.0 MiB' in result.stdout
    assert not list(tmp_path.iterdir())


def test_check_may_run_beside_a_live_daemon(daemon, wire):
    assert run_mtierd("--check", "--socket", daemon.socket).returncode == 0
    assert wire(daemon).call("GetStatus").pid == daemon.pid


def test_a_file_sets_the_banks(start_daemon, wire, tmp_path):
    config = tmp_path / "m.toml"
    config.write_text('[[bank]]\nname = "ram"\nkind = "host"\nsize = "12 mib"\n')
    bank = wire(start_daemon(flags=["--config", config])).bank()
    assert (bank.name, bank.capacity_bytes) == ("ram", 12 * MIB)


def test_a_mistake_in_the_file_is_named_with_its_line(tmp_path):
    config = tmp_path / "m.toml"
    for line, words in [
        ('sise = "1G"', ['"sise"', 'Did you mean "size"']),
        ('size = "1,5G"', ["not a size", "1.5G"]),
        ("size = 4GiB", ["need quotes"]),
        ("size = 16", ["unit missing"]),
        ('size = "900TiB"', ["900.0 TiB is more than the", "smaller"]),
        ('reserve = "900TiB"', ["more than the bank's size"]),
        ("numa_node = 999", ["no NUMA node 999", "numactl"]),
        ('huge_pages = "always"', ["auto, on, off"]),
        ("huge_pages = true", ["in quotes", "auto, on, off"]),
    ]:
        config.write_text(f'[[bank]]\nkind = "host"\n{line}\n')
        for flag in ("--check", "--log-level=info"):
            result = run_mtierd("--config", config, "--socket", tmp_path / "m.sock", flag)
            assert_fails(result, f"{config}:3", *words)
    assert list(tmp_path.iterdir()) == [config]


def test_wrong_usage_has_its_own_exit_status():
    for flags in (["--sockt", "x"], ["--log-level", "loud"], ["--bank"]):
        result = run_mtierd("--check", *flags)
        assert result.returncode == 2
        assert flags[0] in result.stderr


def test_the_socket_comes_from_the_flag_the_file_or_the_environment_in_that_order(tmp_path):
    def chosen(*flags, **env):
        return re.search('socket "(.*)"', run_mtierd("--check", *flags, env=env).stdout)[1]

    config = tmp_path / "m.toml"
    config.write_text('socket = "file"')
    assert chosen("--config", config, "--socket", "flag", MTIER_SOCKET="env") == "flag"
    assert chosen("--config", config, MTIER_SOCKET="env") == "file"
    assert chosen(MTIER_SOCKET="env") == "env"
    assert chosen(MTIER_SOCKET="", XDG_RUNTIME_DIR="") == "/run/mtier/mtierd.sock"
    runtime = "/run" if os.geteuid() == 0 else "/xdg"
    assert chosen(MTIER_SOCKET="", XDG_RUNTIME_DIR="/xdg") == f"{runtime}/mtier/mtierd.sock"


def test_it_makes_its_directory_and_stops_with_its_supervisor(tmp_path, wire):
    path = tmp_path / "new" / "m.sock"
    ours, theirs = socket.socketpair()
    flags = ["--config", os.devnull, "--socket", path, "--supervisor-fd", str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen([MTIERD, *flags], pass_fds=[theirs.fileno()])
    with ours:
        ours.settimeout(PATIENCE)
        assert ours.recv(1)
        assert wire(path).call("GetStatus").pid == process.pid
    assert process.wait(PATIENCE) == 0
