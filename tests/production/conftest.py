import pytest

from bench import systemd as real_systemd
from tests.daemon.conftest import cleanup, connect
from tests.daemon.test_policy import user
from tests.end_to_end.conftest import start_worker
from tests.harness import BUILD

__all__ = ["cleanup", "connect", "start_worker", "user"]


@pytest.fixture
def systemd(request, tmp_path):
    """With the system's units, unless the test is parametrised with "user"."""
    if why := real_systemd.obstacle(BUILD):
        pytest.skip(why)
    with real_systemd.running(BUILD, tmp_path, getattr(request, "param", "system")) as manager:
        yield manager
