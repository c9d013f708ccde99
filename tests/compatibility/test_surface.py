"""What was released stays."""

import pytest

from tests.compatibility import surface
from tests.harness import FAKE_CUDA

pytestmark = pytest.mark.skipif(not FAKE_CUDA.exists(), reason="built without GPU support")


def test_nothing_released_has_gone_or_changed():
    assert sorted(surface.released() - surface.present()) == []


def test_what_is_new_is_recorded():
    new = sorted(surface.present() - surface.released())
    assert new == [], "if it is to stay for good, run: python -m tests.compatibility.surface"
