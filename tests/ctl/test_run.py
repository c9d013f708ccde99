import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ctl.support import ctl, family, kill_at_once, output
from tests.harness import MIB, MTIERCTL, PATIENCE

RUN = ["run", "--bank", "name=ram,kind=host,size=16MiB,reserve=0"]
WAITER = """
import signal, subprocess, sys, time
def leave(number, _):
    answer = subprocess.run(["mtierctl"], stdout=subprocess.DEVNULL)
    sys.exit(number + 10 if answer.returncode == 0 else 1)
for number in sys.argv[1:]:
    signal.signal(int(number), leave)
print("ready", flush=True)
time.sleep(120)
"""


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(tmp_path, monkeypatch):
    private = tmp_path / "private"
    private.mkdir()
    monkeypatch.setenv("TMPDIR", str(private))
    yield
    assert list(private.iterdir()) == []


def start_waiter(*caught):
    process = subprocess.Popen(
        [MTIERCTL, *RUN, "--", sys.executable, "-S", "-c", WAITER, *(str(int(n)) for n in caught)],
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout.readline() == b"ready\n"
    return process


def finish(process):
    """The output closes only when the command and the daemon have both gone."""
    process.communicate(timeout=PATIENCE)
    return process.returncode


def test_the_command_finds_the_banks_that_were_named():
    second = ["--bank", "name=two,kind=host,size=32MiB,reserve=0"]
    banks = json.loads(output(*RUN, *second, "--", "mtierctl", "banks", "--json"))
    sizes = {bank["name"]: bank["capacity_bytes"] for bank in banks}
    assert sizes == {"ram": 16 * MIB, "two": 32 * MIB}


def test_mtier_socket_is_private_unless_one_is_named(tmp_path):
    assert output(*RUN, "--", "printenv", "MTIER_SOCKET").startswith(os.environ["TMPDIR"])
    named = tmp_path / "named.sock"
    assert output(*RUN, "--socket", named, "--", "printenv", "MTIER_SOCKET") == f"{named}\n"
    assert not named.exists()


def test_the_next_run_has_a_share_that_was_asked_for_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "new").write_bytes(data := os.urandom(2 * MIB))
    output("run", "--", "mtierctl", "push", "old", "asked", "--bank", "disk")
    script = """
        mtierctl resize host 1MiB
        mtierctl push new overflowed
        mtierctl push new overflowed --replace
        mtierctl resize host 16MiB
        mtierctl push new asked --replace
    """
    assert output("run", "--", "sh", "-ec", script).count('in bank "disk"') == 3
    shares = json.loads(output("run", "--", "mtierctl", "shares", "--json"))
    assert [share["name"] for share in shares] == ["asked"]
    output("run", "--", "mtierctl", "pull", "asked", "back")
    assert (tmp_path / "back").read_bytes() == data


def test_arguments_pass_untouched():
    words = ["", "a b", "[x,y]", '"q"', "--", "--json", "--help", "$HOME", "*", "banks"]
    assert output(*RUN, "--", "printf", "%s\n", *words).splitlines() == words


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137)]
)
def test_the_exit_status_is_the_commands(script, status):
    assert ctl(*RUN, "--", "sh", "-c", script).returncode == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_the_command_while_the_daemon_still_serves(number):
    process = start_waiter(number)
    process.send_signal(number)
    assert finish(process) == number + 10


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_killing_mtierctl_ends_the_command_and_the_daemon(kill):
    process = start_waiter()
    kill(process.pid, signal.SIGKILL)
    assert finish(process) == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_in_a_slurm_job_the_daemon_outlasts_a_signal_to_every_process(number, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    process = start_waiter(signal.SIGHUP)
    helpers = [pid for pid in family(process.pid)[1:] if os.getsid(pid) != process.pid]
    assert len(helpers) == 2
    for pid in helpers:
        os.kill(pid, number)
    process.send_signal(signal.SIGHUP)
    assert finish(process) == signal.SIGHUP + 10


def test_the_next_run_removes_what_a_killed_job_left_and_nothing_else():
    private = Path(os.environ["TMPDIR"])
    (private / "mtier-source").mkdir(0o700)
    living = start_waiter()
    kept = set(private.iterdir())
    killed = start_waiter()
    kill_at_once(family(killed.pid))
    finish(killed)
    assert set(private.iterdir()) > kept
    output(*RUN, "--", "true")
    assert set(private.iterdir()) == kept
    living.terminate()
    finish(living)
    (private / "mtier-source").rmdir()


@pytest.mark.parametrize(
    ("banks", "parts"),
    [([], 4), (["--bank=kind=host,size=50 %"], 4), (["--bank=kind=host,size=16MiB"], 1)],
)
def test_slurm_tasks_divide_a_percentage_of_memory(banks, parts):
    command = ["run", *banks, "--", "mtierctl", "banks", "--json"]
    alone, among_four = (
        json.loads(output(*command, env={"SLURM_GTIDS": tasks}))[0]["capacity_bytes"]
        for tasks in ("0", "4,5,6,7")
    )
    assert among_four == pytest.approx(alone / parts, abs=MIB)


def test_a_bad_spec_is_named_and_the_command_does_not_run():
    result = ctl("run", "--bank", "kind=host,sise=1GiB", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "sise" in result.stderr


@pytest.mark.parametrize("words", [[], ["--"], ["echo", "a", "--", "b"]])
def test_a_command_that_is_absent_or_divided_is_wrong_usage(words):
    assert ctl(*RUN, *words).returncode == 2


def test_a_command_that_cannot_run_gives_the_shells_status(tmp_path):
    missing = ctl(*RUN, "--", tmp_path / "missing")
    assert missing.returncode == 127
    assert "cannot run" in missing.stderr
    assert ctl(*RUN, "--", tmp_path).returncode == 126
