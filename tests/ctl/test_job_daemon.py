"""The private daemon that a job's processes share, under `mtierctl fit` and `mtier.fit`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ctl.support import ctl, family, output, with_tmpfs
from tests.harness import MTIERCTL, PATIENCE, ROOT, until

# Each member prints its daemon's pid, then again for each line of its input.
SHOW = "while mtierctl status --json | tr -d '\\n' && echo && read -r _; do :; done"
MEMBER = [MTIERCTL, "fit", "--", "sh", "-c", SHOW]
RANK = """
import sys, torch, mtier
print("imported", flush=True)
sys.stdin.readline()
mtier.fit(torch.nn.Linear(1, 1))
for _ in sys.stdin:
    remote = mtier.offload(torch.ones(1 << 20))
    print(mtier._client.current().boot_id, flush=True)
"""


@pytest.fixture
def private(tmp_path, monkeypatch):
    """The temporary directory of a job that names no socket."""
    (tmp_path / "private").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "private"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python_client"))
    monkeypatch.delenv("MTIER_SOCKET")
    return tmp_path / "private"


@pytest.fixture
def alone():
    """A prefix that hides the system's daemon."""
    return with_tmpfs("/run", "1m")


@pytest.fixture
def start(private, alone):
    started = []

    def start(command, **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = {**os.environ, **variables}
        started.append(subprocess.Popen([*alone, *command], env=env, text=True, bufsize=1, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate(timeout=PATIENCE)
    until(lambda: not left_in(private), "the daemon's files to go")


def left_in(directory):
    return list(directory.glob("mtier*"))


def daemon_of(member):
    return json.loads(member.stdout.readline())[0]["pid"]


def ask(process):
    process.stdin.write("\n")
    return process


def leave(process):
    """Its output closes, so the daemon holds none of its pipes."""
    assert process.communicate(timeout=PATIENCE)[1] == ""
    assert process.returncode == 0


def is_running(pid):
    return Path(f"/proc/{pid}").exists()


def test_members_that_start_at_once_share_one_daemon_until_the_last_leaves(start, private):
    *others, last = members = [start(MEMBER) for _ in range(8)]
    [pid] = set(map(daemon_of, members))
    for member in others:
        leave(member)
    assert daemon_of(ask(last)) == pid
    assert {path.stat().st_mode & 0o777 for path in left_in(private)} == {0o700}
    leave(last)
    assert not is_running(pid)
    assert not left_in(private)


def test_it_outlives_a_killed_starter_and_ends_with_a_killed_last_member(start):
    first = start(MEMBER)
    pid = daemon_of(first)
    second = start(MEMBER)
    assert daemon_of(second) == pid
    first.kill()
    first.communicate(timeout=PATIENCE)
    assert daemon_of(ask(second)) == pid
    second.kill()
    until(lambda: not is_running(pid), "the daemon to end")


def test_members_may_come_while_the_daemon_is_ending(start):
    loop = ["sh", "-ec", "for _ in $(seq 8); do mtierctl fit -- mtierctl status; done"]
    for process in [start(loop) for _ in range(3)]:
        leave(process)


def test_a_daemon_that_has_died_is_replaced_for_later_members(start):
    pid = daemon_of(start(MEMBER))
    os.kill(pid, 9)
    until(lambda: not is_running(pid), "the daemon to end")
    assert daemon_of(start(MEMBER)) != pid


def test_each_slurm_step_has_its_own(start):
    members = [start(MEMBER, SLURM_JOB_ID="7", SLURM_STEP_ID=step) for step in "001"]
    first, second, other = map(daemon_of, members)
    assert first == second != other


def test_the_tasks_of_a_step_do_not_divide_the_bank_that_they_share(start):
    members = [start(MEMBER, SLURM_JOB_ID=tasks, SLURM_GTIDS=tasks) for tasks in ("0", "0,1")]
    banks = [json.loads(member.stdout.readline())[0]["banks"][0] for member in members]
    assert banks[0]["capacity_bytes"] == banks[1]["capacity_bytes"]


def test_a_daemon_at_the_default_socket_is_used(start, private, tmp_path):
    default = tmp_path / "runtime/mtier/mtierd.sock"
    bank = "--bank=kind=host,size=16MiB"
    pid = daemon_of(start([MTIERCTL, "run", "--socket", default, bank, "--", "sh", "-c", SHOW]))
    assert daemon_of(start(MEMBER)) == pid
    assert not left_in(private)


@pytest.mark.parametrize("kind", ["open to others", "a link", "another user's"])
def test_a_directory_that_others_could_use_is_refused(private, alone, tmp_path, kind):
    path = Path(output("fit", "--", "find", private, "-name", "log", prefix=alone)).parent
    if kind == "a link":
        (tmp_path / "own").mkdir(0o700)
        path.symlink_to(tmp_path / "own")
    elif kind == "open to others":
        path.mkdir()
        path.chmod(0o770)
    elif os.geteuid() == 0:
        path.mkdir(0o700)
        os.chown(path, 1234, 1234)
    else:
        pytest.skip("only root can make another user's directory")
    result = ctl("fit", "--", "echo", "ran", prefix=alone)
    assert (result.returncode, result.stdout) == (1, "")
    assert "not a directory that only you can use" in result.stderr
    assert list(path.iterdir()) == []


def test_ranks_that_call_fit_share_one_that_outlives_either(start):
    ranks = [start([sys.executable, "-c", RANK]) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["imported\n"] * 2
    for rank in ranks:
        ask(ask(rank))
    [boot_id] = {rank.stdout.readline() for rank in ranks}
    ranks[0].kill()
    ranks[0].communicate(timeout=PATIENCE)
    assert ask(ranks[1]).stdout.readline() == boot_id != ""
    ranks[1].communicate(timeout=PATIENCE)
    assert ranks[1].returncode == 0


def test_a_rank_keeps_its_daemon_through_signals_and_atexit_and_then_leaves_nothing(start, private):
    last_words = "import atexit; atexit.register(lambda: mtier.publish('w', [torch.ones(1)]))"
    rank = start([sys.executable, "-c", last_words + RANK], SLURM_JOB_ID="7")
    assert rank.stdout.readline() == "imported\n"
    boot_id = ask(ask(rank)).stdout.readline()
    for pid in family(rank.pid)[1:]:
        os.kill(pid, signal.SIGTERM)
    assert ask(rank).stdout.readline() == boot_id != ""
    leave(rank)
    assert not left_in(private)


def test_a_rank_does_not_wait_for_a_fork_that_outlives_it(start, private):
    fork = "import os, sys, torch, mtier; mtier.fit(torch.nn.Linear(1, 1)); os.fork() or input()"
    rank = start([sys.executable, "-c", fork])
    assert rank.wait(PATIENCE) == 0
    assert left_in(private)
    ask(rank)


def test_the_readmes_example_needs_no_daemon(start):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed, errors = start([sys.executable, "-c", program]).communicate()
    assert "MiB, down from" in printed, errors


def test_fit_starts_none_if_a_dead_socket_is_named(start, private, tmp_path):
    rank = start([sys.executable, "-c", RANK], MTIER_SOCKET=str(tmp_path / "dead.sock"))
    assert "MTierServiceUnavailableError" in rank.communicate(timeout=PATIENCE)[1]
    assert not left_in(private)
