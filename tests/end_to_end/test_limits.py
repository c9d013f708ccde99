"""At each limit all is well. Just past it comes a refusal that names it, under a cap on memory.

Limits that need a crowd or a crafted peer are tested with their subjects.
"""

import contextlib
import resource
import subprocess

import pytest

import mtier
from tests.daemon.conftest import cleanup, connect  # noqa: F401 (fixtures)
from tests.daemon.wire import SCRATCH, Code, Side, Wire, assert_fails, refused, run_mtierd
from tests.harness import GIB, KIB, MIB, MTIERCTL, PATIENCE

RAM = "name=ram,kind=host,size=256MiB,reserve=0"
CAPPED = ["prlimit", f"--data={512 * MIB}"]

# A file that has so many of the thing, the limit, and how the refusal names it.
FILES = {
    "bytes": (lambda n: "\n" * n, MIB, "1.0 MiB"),
    "bytes in a line": (lambda n: "#" * n, 4 * KIB, "4.0 KiB"),
    "banks": (
        lambda n: "".join(f"[[bank]]\nname='b{i}'\nkind='host'\n" for i in range(n)),
        256,
        "256",
    ),
    "a bank's name": (lambda n: f"[[bank]]\nkind='host'\nname='{'x' * n}'", 64, "64"),
    "a size's text": (lambda n: f"[[bank]]\nkind='host'\nsize='{'1MiB':0>{n}}'", 64, "64"),
    "a size": (lambda n: f"[[bank]]\nkind='host'\nclient_quota={n}", 1 << 50, "1.0 PiB"),
    "a socket's name": (lambda n: f"socket='/run/{'x' * n}'", 80, "80"),
}


@pytest.mark.parametrize("what", FILES)
def test_configuration(what, tmp_path):
    text, limit, named = FILES[what]
    file = tmp_path / "c.toml"
    file.write_text(text(limit))
    assert run_mtierd("--check", "--config", file, prefix=CAPPED).returncode == 0
    file.write_text(text(limit + 1))
    assert_fails(run_mtierd("--check", "--config", file, prefix=CAPPED), named)


def _nested(depth):
    return "[" * depth + "0" + "]" * depth


# The same, as a client's Python.
CALLS = {
    "a share's name": (lambda n: f"mtier.publish('x' * {n}, {{}})", 255, "255"),
    "nesting": (lambda n: f"mtier.publish('s', {_nested(n)})", 64, "64"),
    "values": (lambda n: f"mtier.publish('s', [0] * {n - 1})", 1 << 22, "4,194,304|4194304"),
    "dimensions": (lambda n: f"mtier.publish('s', {{'t': torch.ones([1] * {n})}})", 64, "64"),
}


@pytest.mark.parametrize("what", CALLS)
def test_calls(what, start_daemon, start_worker):
    code, limit, named = CALLS[what]
    worker = start_worker(start_daemon(RAM, prefix=CAPPED))
    worker.run(f"""
        import re, resource
        used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * KIB
        resource.setrlimit(resource.RLIMIT_DATA, (used + {512 * MIB},) * 2)
    """)
    with pytest.raises(mtier.MTierInvalidArgumentError, match=named):
        worker.run(code(limit + 1))
    worker.run(code(limit))


def test_a_block_of_a_pebibyte_is_too_large_for_the_bank_and_one_more_for_any(
    start_daemon, start_worker
):
    worker = start_worker(start_daemon(RAM, prefix=CAPPED))
    with pytest.raises(mtier.MTierOutOfMemoryError):
        worker.run("mtier.allocate(1 << 50, torch.uint8)")
    with pytest.raises(mtier.MTierInvalidArgumentError, match="1 PiB"):
        worker.run("mtier.allocate((1 << 50) + 1, torch.uint8)")


@pytest.mark.parametrize(
    ("variable", "limit"),
    [
        ("MTIER_TIMEOUT", 86_400),
        ("MTIER_COPY_THREADS", 64),
        ("MTIER_IO_THREADS", 64),
        ("MTIER_STAGING", 16 * GIB),
    ],
)
def test_settings(variable, limit, start_daemon):
    status = [MTIERCTL, "--socket", start_daemon(RAM).socket]
    for value in (limit, limit + 1):
        command = ["env", f"{variable}={value}", *CAPPED, *status]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
        assert (ran.returncode, variable in ran.stderr) == (value - limit, value > limit)


def test_a_manifest(start_daemon, connect):  # noqa: F811
    client = connect(start_daemon(RAM, prefix=CAPPED))
    with refused(Code.INVALID_ARGUMENT, "32.0 MiB"):
        client.publish("s", manifest=bytes(32 * MIB + 1))
    client.call("Publish", lease_id=SCRATCH, name=b"s", manifest=bytes(32 * MIB))


def test_connections(start_daemon, cleanup):  # noqa: F811
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 3 * 4096:
        pytest.skip("the limit on descriptors is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    daemon = start_daemon(RAM, prefix=CAPPED)
    cleanup.enter_context(contextlib.closing(Wire(daemon.socket)))
    for count in range(1, 4096 + 2):
        side = cleanup.enter_context(contextlib.closing(Side(daemon.socket)))
        side.hello()
        if count <= 4096:
            side.expect("welcome")
    side.expect_refusal(Code.UNAVAILABLE, "4096")
