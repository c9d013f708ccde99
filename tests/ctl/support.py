"""Running mtierctl, also as another user or on a small disk, and a client for it to list."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import MTIERCTL, PATIENCE

HOLDER = """
import ctypes, os, sys
lib = ctypes.CDLL(os.environ["MTIER_LIB_PATH"])
client, block = ctypes.c_void_p(), ctypes.c_uint64()
assert lib.mtier_connect(None, ctypes.byref(client)) == 0
size = ctypes.c_uint64(int(sys.argv[1]))
assert lib.mtier_allocate(client, b"0", size, None, ctypes.byref(block), None) == 0
print("holding", flush=True)
for line in sys.stdin:
    if line.split():
        call, length = line.split()
        data = ctypes.create_string_buffer(int(length))
        span = (ctypes.c_uint64 * 4)(block.value, 0, ctypes.addressof(data), int(length))
        assert getattr(lib, call)(client, span, ctypes.c_size_t(1), None, None) == 0
        print("moved", flush=True)
    else:
        assert lib.mtier_free(client, block, None, ctypes.c_size_t(0)) == 0
        print("freed", flush=True)
"""


def ctl(*arguments, env=None, prefix=()):
    return subprocess.run(
        [*prefix, MTIERCTL, *arguments],
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
        check=False,
    )


def output(*arguments, **options):
    result = ctl(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments, **options):
    result = ctl(*arguments, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert result.stderr.replace("\n", "").isprintable()
    return result.stderr


def usable(*prefix):
    """A prefix for commands, or a skip where this machine does not allow it."""
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
    if trial.returncode != 0:
        pytest.skip(f"{prefix[0]} is not allowed here: {trial.stderr.strip()}")
    return prefix


def as_user(uid):
    """A prefix. The user can still reach the build and the test's files."""
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return usable("setpriv", *ids, "--inh-caps=+dac_override", "--ambient-caps=+dac_override")


def with_tmpfs(path, size, script='exec "$@"'):
    """A prefix that runs a shell script around the command, with a tmpfs that only they see."""
    mount = f"mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(path))}"
    shell = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    usable(*shell, mount)
    return [*shell, f"{mount} && {script}", "sh"]


def family(pid):
    """A process, and then its descendants."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(each for child in children for each in family(int(child)))]


def kill_at_once(pids):
    """As a scheduler does, so that none sees another end."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in reversed(pids):
            os.kill(pid, number)


def leased(daemon):
    return sum(bank["leased_bytes"] for bank in listing(daemon, "banks"))


def names(daemon):
    return [share["name"] for share in listing(daemon, "shares")]


def listing(daemon, verb):
    return json.loads(output(verb, "--json", "--socket", daemon.socket))


@contextlib.contextmanager
def holder(daemon, size, job, name=sys.executable):
    """A process that holds one block of bank 0. Its command line starts with `name`."""
    with subprocess.Popen(
        [name, "-S", "-c", HOLDER, str(size)],
        executable=sys.executable,
        env={**os.environ, "MTIER_SOCKET": daemon.socket, "MTIER_JOB": job},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline() == b"holding\n"
        yield process


def free(process):
    """Has a holder free its block, whose segment stays in its cache."""
    process.stdin.write(b"\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"freed\n"


def move(process, *, write, read):
    """Has a holder move so many bytes into its block, and out of it."""
    for call, length in [("mtier_write", write), ("mtier_read", read)]:
        process.stdin.write(f"{call} {length}\n".encode())
        process.stdin.flush()
        assert process.stdout.readline() == b"moved\n"


def shared_library(path, source):
    """Compiles C text, to stand in for a library that this machine lacks."""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, timeout=PATIENCE, check=True)
    return path


def usage(*command):
    """The commands and the long options that --help lists."""
    text = subprocess.check_output([*command, "--help"], text=True, timeout=PATIENCE)
    verbs = re.findall(r"^  (\w+) ", text.partition("Subcommands:")[2], re.MULTILINE)
    return verbs, set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", text, re.MULTILINE))
