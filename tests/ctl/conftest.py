import random

import pytest

from tests.ctl.tmux import Tmux
from tests.harness import MIB


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    """Commands find it without --socket."""
    started = start_daemon(
        "name=ram,kind=host,size=128MiB,reserve=0", "name=spare,kind=host,size=32MiB,reserve=0"
    )
    monkeypatch.setenv("MTIER_SOCKET", started.socket)
    return started


@pytest.fixture
def out(tmp_path):
    """An empty directory to pull into."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def make_file(tmp_path):
    """Makes files of random bytes, each unlike the last."""
    source = random.Random(0)

    def make(size=9 * MIB + 1):
        path = tmp_path / f"{source.getrandbits(32):08x}.bin"
        path.write_bytes(source.randbytes(size))
        return path

    return make


@pytest.fixture
def tmux(tmp_path):
    """Starts a shell in a real terminal."""
    started = []

    def start(*shell, **size):
        started.append(Tmux(tmp_path, *shell, **size))
        return started[-1]

    yield start
    for terminal in started:
        terminal.close()
