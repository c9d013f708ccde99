import os
import signal

import pytest

from tests.harness import BUILD, Daemon

os.environ["MTIER_LIB_PATH"] = str(BUILD / "lib" / "libmtier.so")
os.environ["PATH"] = f"{BUILD / 'bin'}{os.pathsep}{os.environ['PATH']}"
# No test may find a daemon that it did not start.
os.environ["MTIER_SOCKET"] = os.path.join(os.devnull, "no-daemon")
os.environ.pop("MTIER_JOB", None)
os.environ.pop("CACHE_DIRECTORY", None)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """A daemon with the default banks must not write to the user's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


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
