"""What the Python tests share: where the build is, real daemons, and bounded waits."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# Holds bin/, lib/ and fake_cuda/.
BUILD = Path(os.environ.get("MTIER_BUILD_DIR", ROOT / "build")).resolve()
# scripts/sanitize sets a sanitized daemon beside the ordinary client.
MTIERD = Path(os.environ.get("MTIER_TEST_DAEMON", BUILD / "bin" / "mtierd")).resolve()
MTIERCTL = BUILD / "bin" / "mtierctl"
FAKE_CUDA = BUILD / "fake_cuda" / "libcuda.so.1"
# What scripts/sim-gpu runs once it has built.
SIM_GPU = [sys.executable, ROOT / "tests/sim_gpu/launcher.py"]

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Only a failing test waits this long, even on a busy machine.
PATIENCE = 300


def until(condition, what="the condition"):
    """Waits for something that another process does and gives no sign of."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def thread_names():
    """Of this process's threads, Python's or not."""
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            yield path.read_text().strip()


def pairs(first, second, third):
    """For `parametrize`: every pair of values comes together. The rest of the product is `full`."""
    return [
        pytest.param(a, b, c, marks=() if (i + j) % len(third) == k else pytest.mark.full)
        for i, a in enumerate(first)
        for j, b in enumerate(second)
        for k, c in enumerate(third)
    ]


def run_python(program, **variables):
    """Runs Python text to its end, in a new process that can import mtier."""
    return subprocess.run(
        [sys.executable, "-c", program],
        env={**os.environ, "PYTHONPATH": f"{ROOT / 'python_client'}:{ROOT}", **variables},
        capture_output=True,
        timeout=PATIENCE,
        check=False,
    )


def on_fake_driver(**settings):
    """The variables that give a process the fake CUDA driver: imex=1 sets FAKE_CUDA_IMEX."""
    paths = [str(FAKE_CUDA.parent), os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "LD_LIBRARY_PATH": ":".join(filter(None, paths)),
        **{f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()},
    }


class Daemon:
    """A real mtierd on a private socket. It ends with the test process, however that ends."""

    def __init__(self, path, banks, *, env=None, flags=(), prefix=()):
        self.socket = str(path)
        self._log = Path(f"{path}.log")
        self._env = {**os.environ, **(env or {})}
        self._command = [*prefix, MTIERD, "--socket", self.socket, *flags]
        if "--config" not in flags:
            self._command += ["--config", os.devnull]
        for bank in banks:
            self._command += ["--bank", bank]
        self.start()

    @property
    def pid(self):
        return self.process.pid

    def log(self):
        return self._log.read_text(errors="replace")

    def start(self):
        self._supervisor, theirs = socket.socketpair()
        with theirs, self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, "--supervisor-fd", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=self._env,
                stderr=log,
            )
        self._supervisor.settimeout(PATIENCE)
        if not self._supervisor.recv(1):
            self.stop()
            raise AssertionError(f"mtierd did not start:\n{self.log()}")

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        # First, since SIGCONT would cancel the stop that LeakSanitizer waits for at the exit.
        if how != signal.SIGKILL:
            self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(how)
        status = self.process.wait(PATIENCE)
        self._supervisor.close()
        return status
