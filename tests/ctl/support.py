"""Running mtierctl, and a client for it to list."""

import contextlib
import json
import os
import subprocess
import sys

from tests.harness import MTIERCTL, PATIENCE

HOLDER = """
import ctypes, os, sys
lib = ctypes.CDLL(os.environ["MTIER_LIB_PATH"])
client, block = ctypes.c_void_p(), ctypes.c_uint64()
assert lib.mtier_connect(None, ctypes.byref(client)) == 0
size = ctypes.c_uint64(int(sys.argv[1]))
assert lib.mtier_allocate(client, b"0", size, None, ctypes.byref(block), None) == 0
print("holding", flush=True)
sys.stdin.read()
"""


def ctl(*arguments, env=None):
    return subprocess.run(
        [MTIERCTL, *arguments],
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
        check=False,
    )


def output(*arguments, env=None):
    result = ctl(*arguments, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def listing(daemon, verb):
    return json.loads(output(verb, "--json", "--socket", daemon.socket))


@contextlib.contextmanager
def holder(daemon, size, job):
    """A process that holds one block of bank 0."""
    with subprocess.Popen(
        [sys.executable, "-S", "-c", HOLDER, str(size)],
        env={**os.environ, "MTIER_SOCKET": daemon.socket, "MTIER_JOB": job},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline() == b"holding\n"
        yield process
