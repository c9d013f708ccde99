import os
import signal

import pytest

from tests.harness import BUILD, Daemon

os.environ["MTIER_LIB_PATH"] = str(BUILD / "lib" / "libmtier.so")
os.environ["PATH"] = f"{BUILD / 'bin'}{os.pathsep}{os.environ['PATH']}"
# No test may find a daemon that it did not start.
os.environ["MTIER_SOCKET"] = os.path.join(os.devnull, "no-daemon")
os.environ.pop("MTIER_JOB", None)


@pytest.fixture
def start_daemon(tmp_path):
    """Starts daemons from bank SPECs, and checks afterwards that each came to no harm."""
    started = []

    def start(*banks, **options):
        started.append(Daemon(tmp_path / f"d{len(started)}.sock", banks, **options))
        return started[-1]

    yield start
    for daemon, status in [(daemon, daemon.stop()) for daemon in started]:
        assert status in (0, -signal.SIGKILL), daemon.log()
        assert "fake CUDA violation" not in daemon.log()
