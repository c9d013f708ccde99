"""Where scripts/test-package leaves what it builds."""

from tests.harness import ROOT

TOOLCHAIN = ROOT / "build-wheel/toolchain"
GLIBC_2_28 = ROOT / "build-wheel/systems/glibc-2.28"
DEBIAN_11 = ROOT / "build-wheel/systems/debian-11"
#: Inside either system.
PYTHON = "/opt/python/bin/python"
