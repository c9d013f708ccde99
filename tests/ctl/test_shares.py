"""push, pull, shares and rm, with plain files."""

import os
import pwd
import re
import signal

import pytest

from tests.ctl.support import as_user, ctl, leased, listing, names, output, refusal
from tests.ctl.terminal import Terminal
from tests.harness import MIB, on_fake_driver, until

pytestmark = pytest.mark.usefixtures("daemon")


def pulled(name, out, **options):
    output("pull", "--", name, out / "pulled", **options)
    return (out / "pulled").read_bytes()


@pytest.mark.parametrize("size", [0, 1, 4095, 4097, 4 * MIB, 9 * MIB + 1])
def test_a_plain_file_comes_back_as_it_was(make_file, out, size):
    source = make_file(size)
    result = ctl("push", source, "blob")
    assert (result.returncode, result.stderr) == (0, "")
    assert pulled("blob", out) == source.read_bytes()
    assert os.listdir(out) == ["pulled"]


@pytest.mark.parametrize("handle", ["fd", "fabric"])
def test_a_plain_file_passes_through_a_gpu_bank(start_daemon, make_file, out, handle):
    driver = on_fake_driver(imex=1)
    gpu = start_daemon(f"name=hbm,kind=gpu,size=64MiB,handle={handle}", env=driver)
    env = {**driver, "MTIER_SOCKET": gpu.socket}
    source = make_file()
    for command in (["push", source, "blob"], ["pull", "blob", out / "back"]):
        result = ctl(*command, env=env)
        assert (result.returncode, result.stderr) == (0, "")
    assert (out / "back").read_bytes() == source.read_bytes()


def test_shares_lists_what_was_pushed_until_it_is_removed(daemon, make_file):
    assert "no share" in output("shares")
    assert 'in bank "spare"' in output("push", make_file(2 * MIB), "b", "--bank", "1", "--public")
    output("push", make_file(1), "a")
    first, second = listing(daemon, "shares")
    assert (first["name"], first["bank"], first["public"]) == ("a", "ram", False)
    assert 0 < second.pop("version") < first["version"] < 2**53
    assert second == {
        "name": "b",
        "bank": "spare",
        "bank_id": 1,
        "size_bytes": 2 * MIB,
        "uid": os.getuid(),
        "readers": 0,
        "public": True,
        "keep": True,
    }
    user = pwd.getpwuid(os.getuid()).pw_name
    row = output("shares").splitlines()[2].split()
    assert row == ["b", user, "spare", "2.0", "MiB", "0", "yes", "yes"]
    output("rm", "a")
    assert names(daemon) == ["b"]
    output("rm", "b")
    until(lambda: leased(daemon) == 0)


def test_a_missing_share_or_bank_is_named(make_file, out):
    assert '"nothing"' in refusal("rm", "nothing")
    assert '"nothing"' in refusal("pull", "nothing", out / "file")
    assert '"nothing"' in refusal("push", make_file(1), "blob", "--bank", "nothing")
    assert os.listdir(out) == []


def test_a_taken_name_is_refused_before_any_lease_unless_replaced(daemon, make_file, out):
    old, new = make_file(10), make_file(20)
    output("push", old, "blob")
    assert "--replace" in refusal("push", new, "blob", "--bank", "spare")
    assert listing(daemon, "banks")[1]["peak_bytes"] == 0
    assert pulled("blob", out) == old.read_bytes()
    output("push", new, "blob", "--replace")
    assert pulled("blob", out) == new.read_bytes()


@pytest.mark.parametrize(
    "name", ["..", "a b", "模型", "-x", "--", "run", "[a,b]", '"q"', "{}%n", "n" * 255]
)
def test_a_name_is_only_text(daemon, make_file, out, name):
    source = make_file(10)
    assert output("push", source, "--", name).rstrip("\n").isprintable()
    assert names(daemon) == [name]
    assert all(line.isprintable() for line in output("shares").split("\n"))
    assert pulled(name, out) == source.read_bytes()
    output("rm", "--", name)
    assert names(daemon) == []


@pytest.mark.parametrize("name", ["a/b", "root/b", "../b", "a\nb", "\x1b[2J", "\udcff", "n" * 256])
def test_a_bad_name_is_refused_before_any_lease(daemon, make_file, name):
    assert "name" in refusal("push", make_file(10), name, "--replace")
    assert listing(daemon, "banks")[0]["peak_bytes"] == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["push", "file"],
        ["push", "file", ""],
        ["push", "file", "name", "--bank", ""],
        ["push", "file", "--", "name", "more"],
        ["pull", "name"],
        ["rm"],
        ["rm", "--"],
        ["trim", ""],
        ["resize", "ram"],
    ],
)
def test_a_missing_or_empty_word_is_wrong_usage(arguments):
    assert ctl(*arguments).returncode == 2


def test_another_user_pulls_only_a_public_share_and_removes_none(daemon, make_file, out):
    owner, other = as_user(41001), as_user(41002)
    source = make_file(10)
    output("push", source, "open", "--public", prefix=owner)
    output("push", source, "closed", prefix=owner)
    assert pulled("41001/open", out, prefix=other) == source.read_bytes()
    refusal("pull", "41001/closed", out / "closed", prefix=other)
    refusal("rm", "41001/open", prefix=other)
    assert "closed" not in output("shares", prefix=other)
    assert names(daemon) == ["41001/closed", "41001/open"]


def test_a_file_too_large_for_its_bank_is_refused(daemon, make_file):
    assert '"spare"' in refusal("push", make_file(33 * MIB), "blob", "--bank", "spare")
    assert (names(daemon), leased(daemon)) == ([], 0)


def test_only_a_regular_file_is_pushed(daemon, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert "not a regular file" in refusal("push", tmp_path / "fifo", "blob")
    assert "not a regular file" in refusal("push", tmp_path, "blob")
    assert "No such file" in refusal("push", tmp_path / "none", "blob")
    assert names(daemon) == []


def test_a_killed_push_leaves_the_old_version_and_loses_no_space(daemon, make_file, out):
    old = make_file(10)
    output("push", old, "blob")
    before = leased(daemon)
    with Terminal("push", make_file(), "blob", "--replace") as push:
        push.await_first_chunk()
        assert leased(daemon) > before
        push.process.send_signal(signal.SIGKILL)
    until(lambda: leased(daemon) == before)
    assert pulled("blob", out) == old.read_bytes()


@pytest.mark.parametrize(("how", "size"), [("shrank", 5), ("grew", 10), ("changed", 9)])
def test_a_file_that_changes_during_a_push_publishes_nothing(daemon, make_file, how, size):
    source = make_file(9 * MIB)
    os.utime(source, (0, 0))
    with Terminal("push", source, "blob") as push:
        push.await_first_chunk()
        source.write_bytes(bytes(size * MIB))
        status, written = push.finish()
    assert (status, names(daemon)) == (1, [])
    assert f"it {how} while it was read" in written
    until(lambda: leased(daemon) == 0)


def test_a_push_that_is_overtaken_leaves_the_winners_version(make_file, out):
    winner = make_file(10)
    with Terminal("push", make_file(), "blob") as push:
        push.await_first_chunk()
        output("push", winner, "blob")
        assert push.finish()[0] == 1
    assert pulled("blob", out) == winner.read_bytes()


def test_a_pull_keeps_the_version_that_it_started_with(daemon, make_file, out):
    source = make_file()
    output("push", source, "blob")
    with Terminal("pull", "blob", out / "file") as pull:
        pull.await_first_chunk()
        assert listing(daemon, "shares")[0]["readers"] == 1
        assert "until its readers have gone" in output("rm", "blob")
        output("push", make_file(), "blob")
        assert pull.finish()[0] == 0
    assert (out / "file").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("columns", [8, 20, 45, 80, 200])
def test_the_progress_bar_fits_the_terminal_and_is_wiped(make_file, out, columns):
    for command in (["push", make_file(), "blob"], ["pull", "blob", out / "file"]):
        with Terminal(*command, columns=columns) as terminal:
            status, written = terminal.finish()
        *frames, last = written.replace("\x1b[K", "").split("\r")[1:]
        assert (status, last) == (0, "")
        assert all(frame.isprintable() and len(frame) < columns for frame in frames)
        percents = [int(re.search(r"(\d+)%", frame)[1]) for frame in frames]
        assert percents == sorted(percents)
        assert percents[0] < percents[-1] == 100


def test_a_dumb_terminal_gets_no_progress_bar(make_file):
    with Terminal("push", make_file(), "blob", term="dumb") as terminal:
        assert terminal.finish() == (0, "")
