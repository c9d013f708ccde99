"""Command prefixes that put a daemon in the surroundings of a container."""

import subprocess
import sys
from pathlib import Path

import pytest


def refusing(call):
    return [sys.executable, "-I", Path(__file__).with_name("refuse.py"), call]


def unshared(*flags):
    """Skips the test on a machine that cannot make these namespaces."""
    trial = subprocess.run(["unshare", *flags, "true"], capture_output=True, text=True, check=False)
    if trial.returncode != 0:
        pytest.skip(f"this machine cannot make namespaces: {trial.stderr.strip()}")
    return ["unshare", *flags]


def seeing(directory, at):
    """The command, and nothing else, finds `directory` mounted at `at`."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return [*unshared("--map-root-user", "--mount"), "sh", "-c", script, "sh", directory, at]
