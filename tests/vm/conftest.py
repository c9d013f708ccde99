"""These tests change the kernel's network and cgroups, so they run only in scripts/vm-check."""

import os
from pathlib import Path

import pytest

from tests.dpu.conftest import cleanup, connect, start_agent  # noqa: F401 (fixtures)
from tests.end_to_end.conftest import start_worker  # noqa: F401 (a fixture)
from tests.network.conftest import disk, start_node  # noqa: F401 (fixtures)
from tests.vm.fabric import Fabric

# UCX 1.13 rejects the headers of Soft RoCE's datagrams, also in its own ucx_perftest.
os.environ["UCX_UD_VERBS_ETH_DGID_CHECK"] = "n"


@pytest.fixture(scope="session", autouse=True)
def _in_the_virtual_machine():
    if "mtier.vm_check" not in Path("/proc/cmdline").read_text():
        pytest.exit("run these tests with scripts/vm-check", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(scope="session")
def fabric():
    return Fabric()


@pytest.fixture
def encrypt():
    """UCX cannot."""
    return False
