"""top filling a real terminal, under a shell with job control."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.ctl.support import holder
from tests.harness import MIB, until

# The second screen, the cursor and wrapping.
MODES = ("alternate_on", "cursor_flag", "wrap_flag")
TAKEN, GIVEN_BACK = ["1", "0", "0"], ["0", "1", "1"]


@pytest.fixture
def top(daemon, tmux):
    """Under dash, which unlike bash does not mend a terminal that a program has left wrong."""
    terminal = tmux(("dash", "-i"))
    terminal.type("stty -g >before; mtierctl top --interval 0.05\r")
    terminal.wait("spare")
    assert terminal.ask(*MODES) == TAKEN
    return terminal


def pid_of(terminal):
    """The shell's foreground job."""
    [shell] = terminal.ask("pane_pid")
    return int(Path(f"/proc/{shell}/stat").read_text().split()[7])


def status_once_given_back(terminal):
    until(lambda: terminal.ask(*MODES) == GIVEN_BACK)
    terminal.type('s=$?; stty -g | cmp - before && echo "restored, status" $s; rm before\r')
    return int(terminal.wait("restored, status ").split("restored, status ")[1].split()[0])


@pytest.mark.parametrize("key", ["q", "\x03"])
def test_a_key_quits_and_restores_the_terminal(top, key):
    top.type(key)
    assert status_once_given_back(top) == 0
    assert "spare" not in top.screen()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_it_and_restores_the_terminal(top, how):
    os.kill(pid_of(top), how)
    assert status_once_given_back(top) == 128 + how


def test_ctrl_z_restores_the_terminal_until_fg(top):
    top.type("\x1a")
    assert status_once_given_back(top) == 128 + signal.SIGTSTP
    top.type("bg; echo still $((6 * 7))\r")
    top.wait("still 42")
    assert top.ask(*MODES) == GIVEN_BACK
    top.type("clear; stty -g >before; fg\r")
    top.wait("spare")
    top.type("q")
    assert status_once_given_back(top) == 0


def test_it_follows_the_size_of_the_terminal(daemon, top):
    with contextlib.ExitStack() as stack:
        for number in range(5):
            stack.enter_context(holder(daemon, MIB, f"job{number}"))
        top.resize(140, 24)
        top.wait(lambda screen: "ACTIVE" in screen and screen.count("job") == 5)
        top.resize(50, 11)
        screen = top.wait("... and 3 more\nq quits")
        assert screen.startswith("mtierd ")
        assert (screen.count("job"), screen.count("READ/s"), screen.count("ACTIVE")) == (2, 2, 0)
        top.resize(2, 2)
        top.wait("mt\nq")
        top.resize(80, 24)
        top.wait(lambda screen: screen.count("job") == 5)


def test_it_says_that_the_daemon_has_gone_and_come_back(daemon, top):
    daemon.stop(signal.SIGKILL)
    top.wait(lambda screen: "Waiting for mtierd" in screen and "spare" not in screen)
    daemon.start()
    top.wait(lambda screen: "restarted (1 time)" in screen and f"pid {daemon.pid}," in screen)


def test_q_works_while_the_daemon_is_stuck(daemon, tmux):
    terminal = tmux()
    terminal.type("stty -g >before; MTIER_TIMEOUT=3600 mtierctl top --interval 0.05\r")
    terminal.wait("spare")
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    threads = Path(f"/proc/{pid_of(terminal)}/task")
    until(lambda: len(list(threads.iterdir())) > 3, "a reading to start")
    terminal.type("q")
    assert status_once_given_back(terminal) == 0


def test_a_hostile_job_cannot_drive_the_terminal(daemon, top):
    top.resize(200, 24)
    with holder(daemon, 1, "\x1b]2;mine\x07\x1b[?1049l\n"):
        top.wait(r"\x1b]2;mine\x07\x1b[?1049l\x0a")
    assert top.ask(*MODES) == TAKEN
    assert top.ask("pane_title") != ["mine"]
