"""What the user docs of the last release show is still there."""

import pytest

from tests.compatibility import surface
from tests.harness import FAKE_CUDA


@pytest.mark.skipif(not FAKE_CUDA.exists(), reason="built without GPU support")
def test_nothing_released_has_gone_or_changed():
    released = set(surface.RELEASED.read_text().splitlines())
    assert sorted(released - surface.present()) == []


def test_a_release_records_only_what_the_docs_show():
    shown = [
        "python mtier.offload(non_blocking=False) at 2",
        "python mtier.RemoteTensor.prefetch",
        "python mtier.MTierInvalidArgumentError is a ValueError",
        "variable MTIER_SOCKET",
    ]
    hidden = [
        "python mtier.offload(in_no_page=False) at 4",
        "python mtier.RemoteTensor.in_no_page",
        "python mtier.RemoteTensor is a InNoPage",
        "variable MTIER_IN_NO_PAGE",
    ]
    assert list(surface.documented(shown + hidden)) == shown
