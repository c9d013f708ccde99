import os
import signal

import pytest

from tests.ctl.support import ctl, holder, listing, move, output, with_tmpfs
from tests.harness import MIB, until


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(
        "name=ram,kind=host,size=64MiB,reserve=0,overflow=spare",
        "name=spare,kind=host,size=32MiB,reserve=0",
    )


def test_status_is_the_default_and_shows_how_full_each_bank_is(daemon):
    with holder(daemon, 32 * MIB, "train"):
        for verb in ([], ["status"]):
            text = output(*verb, env={"MTIER_SOCKET": daemon.socket})
            assert f"pid {daemon.pid}," in text
            assert "1 client\n" in text
            ram, spare = text.splitlines()[-2:]
            assert "[##########..........]  50%" in ram
            assert "[....................]   0%" in spare
        [status] = listing(daemon, "status")
    assert (status["pid"], status["socket"]) == (daemon.pid, daemon.socket)
    assert status["client_count"] == 1


def test_banks_gives_the_promised_keys(daemon):
    with holder(daemon, 32 * MIB, "train"):
        ram, spare = listing(daemon, "banks")
    expected = {
        "id": 0,
        "name": "ram",
        "kind": "host",
        "state": "ready",
        "capacity_bytes": 64 * MIB,
        "leased_bytes": 32 * MIB,
        "available_bytes": 32 * MIB,
        "peak_bytes": 32 * MIB,
        "overflow": 1,
    }
    assert {key: ram[key] for key in expected} == expected
    assert (spare["id"], spare["overflow"]) == (1, None)
    row = output("banks", "--socket", daemon.socket).splitlines()[1].split()
    assert (row[:4], row[-1]) == (["0", "ram", "host", "ready"], "spare")


def test_clients_shows_who_holds_what_until_they_leave(daemon):
    with holder(daemon, 1000, "train") as process:
        [client] = listing(daemon, "clients")
        leased = listing(daemon, "banks")[0]["leased_bytes"]
        row = output("clients", "--socket", daemon.socket).splitlines()[1].split()
    assert (client["pid"], client["uid"], client["job"]) == (process.pid, os.getuid(), "train")
    assert "python" in client["command"]
    held = {"leased_bytes": leased, "active_bytes": 1000, "written_bytes": 0, "read_bytes": 0}
    assert {key: client[key] for key in held} == held
    assert client["banks"] == [{"id": 0, "name": "ram", **held}]
    assert (row[0], row[2:4]) == (str(process.pid), ["train", "ram"])
    until(lambda: listing(daemon, "clients") == [])
    assert "No client" in output("clients", "--socket", daemon.socket)


def test_banks_and_clients_count_the_bytes_moved(daemon):
    with holder(daemon, MIB, "train") as process:
        move(process, write=3000, read=1000)
        bank = listing(daemon, "banks")[0]
        [client] = listing(daemon, "clients")
    for figures in (bank, client, client["banks"][0]):
        assert (figures["written_bytes"], figures["read_bytes"]) == (3000, 1000)


@pytest.mark.parametrize("verb", ["banks", "clients"])
def test_options_go_before_or_after_the_verb(daemon, verb):
    options = ["--socket", daemon.socket, "--json"]
    assert output(*options, verb) == output(verb, *options)


@pytest.mark.parametrize(("given", "label"), [("", "7"), ("mine", "mine")])
def test_a_slurm_jobs_number_is_its_label_unless_it_has_one(daemon, monkeypatch, given, label):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with holder(daemon, 1, given):
        assert [client["job"] for client in listing(daemon, "clients")] == [label]


def test_another_users_runtime_directory_is_passed_over(tmp_path):
    (tmp_path / "theirs").mkdir(0)
    powerless = with_tmpfs("/run", "1m", 'exec setpriv --bounding-set=-all "$@"')
    variables = {"XDG_RUNTIME_DIR": str(tmp_path / "theirs"), "MTIER_SOCKET": ""}
    result = ctl("status", env=variables, prefix=powerless)
    assert result.returncode == 3
    assert 'listening at "/run/mtier/mtierd.sock"' in result.stderr


@pytest.mark.parametrize("job", ["\x1b[2J\x07", "a\nb\rc", "\u202egnp\x9b", '"},{%s{}', "\udcff"])
def test_a_hostile_job_name_stays_text(daemon, job):
    with holder(daemon, 1, job):
        lines = output("clients", "--socket", daemon.socket).split("\n")
        [client] = listing(daemon, "clients")
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)
    assert client["job"] == job.replace("\udcff", "\ufffd")


@pytest.mark.parametrize("name", ["{}%n{0}", "<b>$(id)", "内存"])
def test_a_hostile_bank_name_stays_text(start_daemon, name):
    daemon = start_daemon(f"name={name},kind=host,size=16MiB,reserve=0")
    with holder(daemon, 1, "job"):
        for verb in ("status", "banks", "clients"):
            assert name in output(verb, "--socket", daemon.socket)
    assert listing(daemon, "banks")[0]["name"] == name


def test_a_daemon_that_does_not_answer_is_status_1(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    result = ctl("--socket", daemon.socket, env={"MTIER_TIMEOUT": "0.05"})
    assert result.returncode == 1
    assert "did not answer" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["bogus"],
        ["--bogus"],
        ["banks", "clients"],
        ["--socket"],
        ["--socket", ""],
        ["--", "true"],
        ["--json", "trim"],
    ],
)
def test_wrong_usage_is_status_2(arguments):
    result = ctl(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--help" in result.stderr


def test_no_daemon_is_status_3(tmp_path):
    result = ctl("banks", "--json", "--socket", tmp_path / "none\x1b.sock")
    assert (result.returncode, result.stdout) == (3, "")
    assert "none\\x1b.sock" in result.stderr
