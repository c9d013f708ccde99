import gc
import os
import signal

import pytest

from tests.harness import BUILD, Daemon

os.environ["MTIER_LIB_PATH"] = str(BUILD / "lib" / "libmtier.so")
os.environ["PATH"] = f"{BUILD / 'bin'}{os.pathsep}{os.environ['PATH']}"
# No test may find a daemon that it did not start.
os.environ["MTIER_SOCKET"] = os.path.join(os.devnull, "no-daemon")
for name in ("MTIER_JOB", "CACHE_DIRECTORY", "SLURM_JOB_ID", "SLURM_GTIDS"):
    os.environ.pop(name, None)

# scripts/vm-check names them.
collect_ignore = ["vm"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Most tests collect garbage, and would spend most of their time on PyTorch's own objects."""
    gc.collect()
    gc.freeze()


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
