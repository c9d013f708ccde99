"""Completion: what mtierctl offers, and what Tab does with it in each real shell."""

import pytest

from tests.ctl.support import ctl, names, output, usage
from tests.ctl.tmux import BASH
from tests.harness import MTIERCTL, ROOT, until

SHELLS = {
    "bash": (BASH, "source <(mtierctl completion bash)"),
    "zsh": (("zsh", "-f"), "autoload compinit; compinit -uD; source <(mtierctl completion zsh)"),
    "fish": (("fish", "--no-config"), "mtierctl completion fish | source"),
}
# Each starts with its own letter. Run as code, some would make a file.
HOSTILE = [
    "a$(touch hit)`touch hit`",
    "b two  words",
    "c';touch hit;'",
    'd";touch hit;"',
    "e*?[x]{1,2}",
    "f:g=h@i",
    "g\\n\\",
    "h!!&|<>#~%",
    "i内存",
    "j(touch hit)$HOME",
]


def offered(*words):
    kind, *lines = output("__complete", *words).splitlines()
    return [line.partition("\t")[0] for line in lines] if kind == "words" else kind


@pytest.fixture(params=SHELLS)
def shell(request, daemon, tmux):
    command, setup = SHELLS[request.param]
    terminal = tmux(command, columns=200, rows=50)
    terminal.type(f"{setup}; clear; printf 'set%s\\n' up\r")
    terminal.wait("setup\n")
    return terminal


def test_every_command_and_option_of_help_is_offered():
    verbs, options = usage(MTIERCTL)
    assert "doctor" in verbs
    assert (offered(""), set(offered("-"))) == (verbs, options)
    for verb in verbs:
        assert set(offered(verb, "--")) == usage(MTIERCTL, verb)[1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["resize", ""], ["ram", "spare"]),
        (["resize", "ram", ""], []),
        (["bench", "--json", "--bank", ""], ["ram", "spare"]),
        (["bench", "--bank=r"], ["--bank=ram", "--bank=spare"]),
        (["push", "--bank", "ram", ""], "files"),
        (["pull", "name", ""], "files"),
        (["--socket", ""], "files"),
        (["run", "--bank", ""], []),
        (["run", "--", ""], "commands"),
        (["run", "--", "ls", "--bank", ""], "files"),
        (["fit", "--memory", ""], []),
        (["fit", "--memory", "1G", "--", ""], "commands"),
        (["fit", "--", "ls", ""], "files"),
        (["completion", ""], ["bash", "zsh", "fish"]),
    ],
)
def test_each_place_gets_its_own_kind_of_word(daemon, words, expected):
    assert offered(*words) == expected


def test_names_come_from_the_socket_on_the_line(start_daemon):
    daemon = start_daemon("name=there,kind=host,size=16MiB,reserve=0")
    assert offered("--socket", daemon.socket, "trim", "") == ["there"]
    assert offered("trim", f"--socket={daemon.socket}", "") == ["there"]
    result = ctl("__complete", "trim", "")
    assert (result.returncode, result.stdout, result.stderr) == (0, "words\n", "")


def test_a_name_that_looks_like_an_option_is_offered_after_two_dashes(daemon, make_file):
    output("push", "--", make_file(1), "--help")
    assert (offered("rm", ""), offered("rm", "--", "")) == ([], ["--help"])


def test_tab_completes_commands_options_banks_and_files(shell, daemon, tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"data")
    shell.type("mtierctl pus\t--ban\tsp\twei\tblob\r")
    shell.wait("mtierctl push --bank spare weights.bin blob")
    until(lambda: names(daemon) == ["blob"])
    shell.type("mtierctl bench --bank=sp\t")
    shell.wait("--bank=spare")


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_tab_completes_a_hostile_name_to_itself(shell, daemon, make_file, tmp_path, quote):
    source = make_file(1)
    for name in HOSTILE:
        output("push", source, name)
    for name in HOSTILE:
        shell.type(f"clear; mtierctl rm {quote}{name[0]}\t\r")
        shell.wait(f'Removed "{name}"')
    assert names(daemon) == []
    assert not (tmp_path / "hit").exists()


@pytest.mark.parametrize(("name", "typed"), [("'x';touch hit;'", "'"), ("!x", '"'), ("f:g", "f:")])
def test_tab_goes_on_from_a_quote_or_a_colon(shell, daemon, make_file, name, typed):
    output("push", make_file(1), name)
    shell.type(f"mtierctl rm {typed}\t\r")
    shell.wait(f'Removed "{name}"')
    assert names(daemon) == []


@pytest.mark.parametrize("name", SHELLS)
def test_the_printed_script_is_the_one_that_is_installed(name):
    source = ROOT / "client" / "ctl" / "completion" / f"mtierctl.{name}"
    assert output("completion", name) == source.read_text()


def test_another_shell_is_wrong_usage():
    result = ctl("completion", "csh")
    assert (result.returncode, result.stdout) == (2, "")
    assert "bash" in result.stderr
