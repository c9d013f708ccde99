"""The agent's settings, and its start."""

import contextlib
import os
import re
import socket
import subprocess
from types import SimpleNamespace

import pytest

from tests.agent.speaker import DAEMON, Connection
from tests.agent.support import RAM, TOKEN, write_token
from tests.daemon.wire import assert_fails, run_mtierd
from tests.harness import KIB, MIB, MTIERD, on_fake_driver


@pytest.fixture
def token_file(tmp_path):
    return write_token(tmp_path / "token")


@pytest.fixture
def run(tmp_path, token_file):
    def run_with(*flags, bank=RAM, env=None, **keys):
        keys = {"listen": "127.0.0.1:0", "token_file": token_file, **keys}
        spec = ",".join(f"{key}={value}" for key, value in keys.items() if value is not None)
        flags = ["--socket", tmp_path / "s", "--bank", bank, "--agent", spec, *flags]
        return run_mtierd(*flags, env=env)

    return run_with


def test_welcome_tells_the_settings(start_node):
    def told(**keys):
        welcome = start_node(**keys).daemon.welcome
        return welcome.grace_ms, welcome.chunk_bytes, welcome.queue_depth

    assert told() == (30_000, 2 * MIB, 4)
    assert told(grace="1500 MS", chunk=10_000, queue_depth=1) == (1500, 8 * KIB, 1)
    assert told(grace="2.5s", staging="64KiB") == (2500, 64 * KIB, 4)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("listen", [None, "", ":1", "127.0.0.1:65536", "127.0.0.1:port"]),
        ("token_file", [None, "", "/", "/dev/zero", "/dev/null/token"]),
        ("encrypt", ["", "maybe", "0", "on"]),
        ("grace", ["0", "500ms", "-1", "3601", "nan", "1e99", "30m", "soon"]),
        ("chunk", ["0", "1GiB", "50%", "big"]),
        ("staging", ["0", "-1"]),
        ("queue_depth", ["0", "257", "many"]),
        ("workers", ["0", "1025"]),
    ],
)
def test_bad_settings_stop_the_start(run, key, values):
    for value in values:
        assert_fails(run(**{key: value}), "--agent", f": {key}: ")


def test_unusable_token_is_refused_with_the_remedy(run, token_file):
    for text, problem in ((" \r\n", "is empty"), ("short\n", "at least 8"), ("x" * 5000, "4096")):
        token_file.write_text(text)
        assert_fails(run(), problem, "/dev/urandom")
    token_file.unlink()
    assert_fails(run("--check"), "No such file", "/dev/urandom")
    os.mkfifo(token_file)
    assert_fails(run(), "is empty")


@pytest.mark.parametrize(("mode", "words"), [(0o644, "can read"), (0o602, "can write")])
def test_token_that_is_open_to_every_user_is_refused_until_the_chmod_is_run(
    run, tmp_path, mode, words
):
    path = write_token(tmp_path / "it's a $token")
    path.chmod(mode)
    for flags in ([], ["--check"]):
        result = run(*flags, token_file=path)
        assert_fails(result, "token_file", f"every user {words}", f"{mode:04o}")
    subprocess.run(re.search("run: (chmod .*)", result.stderr)[1], shell=True, check=True)
    assert run("--check", token_file=path).returncode == 0


@pytest.mark.parametrize("mode", [0o400, 0o440, 0o660])
def test_token_may_be_a_groups_and_behind_a_link(run, tmp_path, token_file, mode):
    token_file.chmod(mode)
    (tmp_path / "link").symlink_to(token_file)
    assert run("--check", token_file=tmp_path / "link").returncode == 0


def test_token_from_a_windows_editor_reads_like_a_clean_one(node):
    node.agent.stop()
    node.agent.token_file.write_bytes(f"\ufeff  {TOKEN} \r\n\r\n".encode())
    node.agent.start()
    node.reconnect()


def test_port_in_use_stops_a_start_but_not_a_check(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_fails(run(listen=listen), listen, "in use")
        checked = run("--check", listen=listen, workers=3)
    assert checked.returncode == 0, checked
    assert (
        f"agent on {listen} (grace 30 s, chunk 2.0 MiB, queue_depth 4, workers 3" in checked.stdout
    )


def test_agent_needs_a_bank_that_it_can_serve(run):
    assert_fails(run(bank="kind=gpu,size=64MiB", env=on_fake_driver()), "host and disk banks")


def test_table_in_a_file_is_read_and_blamed_by_line(tmp_path, token_file):
    config = tmp_path / "mtierd.toml"
    start = f'[agent]\nlisten = "127.0.0.1"\ntoken_file = "{token_file}"\n'
    config.write_text(f"{start}grace = 5\n")
    flags = ("--config", config, "--bank", RAM, "--check")
    assert "agent on 127.0.0.1:18517 (grace 5 s" in run_mtierd(*flags).stdout
    for value, words in (("true", ", encrypted)"), ("false", ", not encrypted)")):
        config.write_text(f"{start}encrypt = {value}\n")
        assert words in run_mtierd(*flags).stdout
    config.write_text(f"{start}grace = 0\n")
    assert_fails(run_mtierd(*flags), "mtierd.toml:4", "grace")


def test_unprivileged_user_needs_only_the_flag():
    """It has neither XDG_RUNTIME_DIR nor a home, and only its own /run and /var/tmp to see."""
    script = """
        exec 8<"$0"
        mount -t tmpfs -o mode=755 none /run && mount -t tmpfs none /var/tmp &&
        echo "$TOKEN" > /run/token && chmod 600 /run/token && chown 54321 /run/token &&
        exec setpriv --reuid=54321 --regid=54321 --clear-groups /proc/self/fd/8 "$@"
    """
    flags = ["--config", os.devnull, "--agent", "listen=127.0.0.1:0,token_file=/run/token"]
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", script, MTIERD, *flags],
        env={"PATH": os.environ["PATH"], "TOKEN": TOKEN},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            log = ""
            while "ready" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            assert "no socket" in log
            port = int(re.search(r"agent listening on \S+:(\d+)", log)[1])
            with contextlib.closing(
                Connection(SimpleNamespace(host="127.0.0.1", port=port, encrypt=True))
            ) as one:
                assert one.greet(TOKEN.encode(), DAEMON).call(find_bank={}).find_bank.banks
        finally:
            process.terminate()
    assert process.returncode == 0
