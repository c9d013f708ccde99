"""Asking daemons for all the memory that they will give, and taking it from them."""

import contextlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from tests.daemon.wire import Code

HOG = """
import mmap, sys
taken = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
print(flush=True)
sys.stdin.read()
"""


def kills():
    """How many processes the kernel has killed for memory, in any cgroup."""
    return int(re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[1])


def lease_all(client, size, bank_id=0, **fields):
    """Returns the bytes that it was granted, and why it was refused more."""
    granted = 0
    with pytest.raises(grpc.RpcError) as refusal:  # noqa: PT012
        for lease_id in itertools.count(1000 * bank_id + 1):
            granted += client.lease(lease_id, size, bank_id=bank_id, **fields).size_bytes
    assert refusal.value.code() == Code.RESOURCE_EXHAUSTED, refusal.value.details()
    return granted, refusal.value.details()


@contextlib.contextmanager
def hog(size, prefix):
    """A process that holds so much memory of its own."""
    command = [*prefix, sys.executable, "-S", "-c", HOG, str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
    assert process.returncode == 0
