"""top's frames, as a script gets them."""

import contextlib
import itertools
import json
import re
import subprocess
import unicodedata

import pytest

from tests.ctl.support import ctl, holder, move, output
from tests.ctl.terminal import on_terminal
from tests.harness import MIB, MTIERCTL, PATIENCE

INTERVAL = 0.05
TOP = ["top", "--interval", str(INTERVAL)]
HOSTILE = ["\x1b[2J\x1b]0;x\x07", "a\nb\rc\td", "\u202egnp\x9b", "\"'},{%s{}", "\udcff"]


def cells(line):
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in line)
    return len(line) + wide - sum(unicodedata.combining(letter) > 0 for letter in line)


@contextlib.contextmanager
def frames():
    with subprocess.Popen(
        [MTIERCTL, *TOP, "--json", "--count", "0"], stdout=subprocess.PIPE
    ) as top:
        try:
            lines = itertools.islice(top.stdout, round(PATIENCE / INTERVAL))
            yield (frame for line in lines for frame in json.loads(line))
        finally:
            top.kill()


def first(stream, condition):
    return next(filter(condition, stream))


def test_a_script_gets_one_plain_frame_with_the_largest_client_first(daemon):
    with holder(daemon, 1, "small"), holder(daemon, 64 * MIB, "large"):
        text = output("top", env={"TERM": "xterm"})
    assert text.count("mtierd ") == 1
    assert text.replace("\n", "").isprintable()
    assert re.search(r"^spare +host +\[\.+\] +0% +0 B +32.0 MiB +0 B +0 B$", text, re.MULTILINE)
    assert [line.split()[2] for line in text.splitlines()[-2:]] == ["large", "small"]


def test_count_gives_that_many_frames(daemon):
    assert output(*TOP, "--count", "3").count("mtierd ") == 3
    lines = output(*TOP, "--count", "3", "--json").splitlines()
    assert [len(json.loads(line)) for line in lines] == [1, 1, 1]


def test_rates_add_up_to_the_bytes_moved_by_bank_and_client(daemon):
    with holder(daemon, 8 * MIB, "busy") as busy, holder(daemon, 1, "idle"):
        move(busy, write=MIB, read=MIB)  # before top, so in no rate
        with frames() as stream:
            seen = [next(stream)]
            move(busy, write=8 * MIB, read=2 * MIB)
            while seen[-1]["banks"][0]["read_bytes"] < 3 * MIB:
                seen.append(next(stream))
            seen.append(next(stream))

    def moved(part):
        return [
            sum(
                part(frame)[f"{way}_bytes_per_second"] * frame["interval_seconds"] for frame in seen
            )
            for way in ("written", "read")
        ]

    def job(name):
        return lambda frame: first(frame["clients"], lambda client: client["job"] == name)

    expected = pytest.approx([8 * MIB, 2 * MIB], rel=1e-4)
    assert moved(lambda frame: frame["banks"][0]) == expected
    assert moved(job("busy")) == expected
    assert moved(lambda frame: job("busy")(frame)["banks"][0]) == expected
    assert moved(job("idle")) == moved(lambda frame: frame["banks"][1]) == [0, 0]


def test_frames_go_on_through_a_restart_and_have_no_rate_across_it(daemon):
    with frames() as stream:
        before = next(stream)
        daemon.stop()
        assert first(stream, lambda frame: frame["error"])["banks"] == []
        daemon.start()
        after = first(stream, lambda frame: not frame["error"])
        later = next(stream)
    assert (before["restarts"], after["restarts"], later["restarts"]) == (0, 1, 1)
    assert before["boot_id"] != after["boot_id"]
    rates = [frame["banks"][0]["written_bytes_per_second"] for frame in (before, after, later)]
    assert rates == [0, None, 0]


@pytest.mark.parametrize("text", HOSTILE)
def test_a_hostile_job_and_command_line_stay_text(daemon, text):
    with holder(daemon, 1, text, name=text):
        lines = output(*TOP).split("\n")
        line = output(*TOP, "--json")
    assert len(lines) == 9
    assert all(line.isprintable() for line in lines)
    assert line.isascii()
    [client] = json.loads(line)[0]["clients"]
    assert client["job"] == client["command"].split(" -S")[0] == text.replace("\udcff", "\ufffd")


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_wide_and_combining_characters_keep_the_columns_straight(daemon, locale):
    with contextlib.ExitStack() as stack:
        for job in ["plain", "训练任务", "cafe\u0301", "🚀🚀"]:
            stack.enter_context(holder(daemon, 1, job))
        rows = output(*TOP, env={"LC_ALL": locale}).splitlines()[-4:]
    assert len({cells(row.partition(" ram ")[0]) for row in rows}) == 1


def test_no_line_is_wider_than_the_terminal(start_daemon):
    daemon = start_daemon(f"name={'内存' * 10},kind=host,size=64MiB,reserve=0")
    with holder(daemon, 1, "训练" * 40, name="x" * 300):
        for columns in (1, 2, 7, 20, 39, 40, 61, 79, 80):
            arguments = [*TOP, "--count", "1", "--socket", daemon.socket]
            text = on_terminal(*arguments, columns=columns, NO_COLOR="1")
            assert max(map(cells, text.splitlines())) <= columns
    for title in ("USAGE", "SIZE", "PID", "JOB", "LEASED", "WRITE/s", "READ/s"):
        assert title in text


def test_a_dumb_terminal_gets_one_plain_frame(daemon):
    text = on_terminal(*TOP, TERM="dumb")
    assert (text.count("mtierd "), text.count("\x1b")) == (1, 0)


@pytest.mark.parametrize(
    "option",
    [*(f"--interval={bad}" for bad in ("0", "-1", "nan", "inf", "1s", "1e99")), "--count=-1"],
)
def test_a_bad_interval_or_count_is_wrong_usage(option):
    result = ctl("top", option)
    assert result.returncode == 2
    assert result.stderr.startswith(f"mtierctl: {option.partition('=')[0]}: ")


def test_no_daemon_is_status_3():
    result = ctl("top")
    assert (result.returncode, result.stdout) == (3, "")
