import contextlib
import os

import pytest

from tests.daemon.disks import Drive
from tests.daemon.wire import Client, Side, Wire


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


def _opener(kind, cleanup):
    def open_one(daemon, **options):
        path = getattr(daemon, "socket", daemon)
        return cleanup.enter_context(contextlib.closing(kind(os.fspath(path), **options)))

    return open_one


@pytest.fixture
def wire(cleanup):
    """Opens the gRPC socket of a daemon, or at a path."""
    return _opener(Wire, cleanup)


@pytest.fixture
def side(cleanup):
    """Opens the side socket, and says nothing."""
    return _opener(Side, cleanup)


@pytest.fixture
def connect(cleanup):
    """Opens both sockets as a client."""
    return _opener(Client, cleanup)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("name=ram,kind=host,size=16MiB,reserve=0")


@pytest.fixture
def drive(request, cleanup, tmp_path):
    """An ext4, unless the test is parametrised with "tmpfs"."""
    made = Drive(tmp_path, getattr(request, "param", "ext4"))
    return cleanup.enter_context(contextlib.closing(made))
