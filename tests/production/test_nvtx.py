"""What a profiler is shown."""

import pytest

from tests.harness import BUILD, run_python
from tests.production.support import host

RECORDER = BUILD / "tests/production/libnvtx_recorder.so"


@pytest.mark.skipif(not RECORDER.exists(), reason="built without GPU support")
def test_transfers_are_ranges_with_their_bytes(start_daemon):
    ran = run_python(
        "import torch, mtier; mtier.offload(torch.ones(256)).prefetch()",
        MTIER_SOCKET=start_daemon(host("ram")).socket,
        NVTX_INJECTION64_PATH=str(RECORDER),
    )
    assert ran.stdout.decode().splitlines() == [
        "push mtier offload 1024",
        "pop mtier",
        "push mtier prefetch 1024",
        "pop mtier",
    ], ran.stderr
