import re

import pytest

from tests.ctl.support import holder, output
from tests.ctl.terminal import on_terminal
from tests.harness import MIB

COMMANDS = [["status"], ["banks"], ["doctor"], ["top", "--count=1", "--interval=0.05"]]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_only_a_terminal_that_wants_colour_gets_it(daemon, command):
    assert "\x1b[32m" in on_terminal(*command)
    assert "\x1b" not in on_terminal(*command, NO_COLOR="1")
    assert "\x1b" not in on_terminal(*command, TERM="dumb")
    assert "\x1b" not in on_terminal(*command, "--json")
    assert "\x1b" not in output(*command, env={"TERM": "xterm"})


def test_a_full_bank_is_red_and_colour_moves_no_column(daemon):
    with holder(daemon, 128 * MIB, "train"):
        coloured, plain = on_terminal("status"), output("status")
    assert "\x1b[31m[####" in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured).splitlines()[-3:] == plain.splitlines()[-3:]


def test_a_long_job_and_command_are_shortened_on_a_terminal_only(daemon):
    with holder(daemon, 1, "j" * 100):
        assert max(map(len, on_terminal("clients", NO_COLOR="1").splitlines())) == 80
        assert "j" * 100 in output("clients")
