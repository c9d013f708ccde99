import pytest
import torch

from mtier.training import activations
from tests.python import gpus
from tests.python.conftest import _no_race, agent, connect, disk, gpu  # noqa: F401 (fixtures)
from tests.training.support import LateCopies


@pytest.fixture(autouse=True)
def _fresh_histories():
    """What a line of the program has learnt in one test is not carried into the next."""
    activations._history.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id=gpus.NAME)])
def device(request, monkeypatch):
    if request.param == "cuda":
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    yield torch.device(request.param)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def ram(connect):  # noqa: F811
    return connect("name=ram,kind=host,size=256MiB,reserve=0")


@pytest.fixture(params=["host", "disk", "dpu", "late"])
def bank(request, connect, disk, monkeypatch):  # noqa: F811
    """Small, so that each step uses the room of the one before. With "late", no copy between the
    CPU and a bank begins until something waits for it."""
    if request.param == "dpu":
        yield connect(request.getfixturevalue("agent").bank_spec(size="24MiB"))
    elif request.param == "disk":
        yield connect(disk.replace("256MiB", "24MiB"))
    else:
        daemon = connect("name=ram,kind=host,size=24MiB,reserve=0")
        late = LateCopies(monkeypatch) if request.param == "late" and gpus.FAKE else None
        yield daemon
        if late:
            late.close()


@pytest.fixture
def late(ram, monkeypatch):
    if not gpus.FAKE:
        pytest.skip("copies are held by the fake driver's streams")
    copies = LateCopies(monkeypatch)
    yield copies
    copies.close()
