import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def wheel():
    if "MTIER_WHEEL" not in os.environ:
        pytest.fail("these tests need what scripts/test-package builds. Run that", pytrace=False)
    return Path(os.environ["MTIER_WHEEL"])
