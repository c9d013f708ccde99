"""A throw-away copy of a machine, where packages can be installed and libraries deleted."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.daemon.launchers import unshared
from tests.harness import PATIENCE, ROOT, until
from tests.packages.support import run

PATH = "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin"


class Machine:
    """See machine.sh. Files reach it through `mnt`."""

    def __init__(self, place, cgroup="", system="/"):
        if os.geteuid() != 0 or "overlay" not in Path("/proc/filesystems").read_text():
            pytest.skip("a copy of the machine needs root and overlayfs")
        unshared("--mount", "--cgroup", "--pid", "--net", "--fork")
        self.mnt = place / "mnt"
        self.mnt.mkdir()
        self.mnt.chmod(0o777)
        script = Path(__file__).with_name("machine.sh")
        self._process = subprocess.Popen(
            ["sh", script, place, ROOT, sysconfig.get_path("purelib"), system, cgroup],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"ready\n"
        pid = self._process.pid
        (self._init,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        if cgroup:
            until(self.path("/run/systemd/private").exists, "systemd")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=PATIENCE)

    def path(self, inside):
        return Path(f"/proc/{self._init}/root{inside}")

    def add(self, *files):
        for file in files:
            Path(shutil.copy(file, self.mnt)).chmod(0o644)

    def install_wheel(self, wheel, python, *, user="root"):
        """Into /mnt/venv, which borrows PyTorch from the environment of the tests."""
        self.add(wheel)
        self.run(
            f"{python} -m venv --without-pip venv; cd venv/lib/*/site-packages;"
            "echo /opt/site-packages >borrowed.pth; cd /mnt;"
            "venv/bin/python -m pip install --no-index *.whl",
            user=user,
        )

    def run(self, script, *, user="root"):
        """Runs shell commands in /mnt, and returns all that they print."""
        enter = ["nsenter", "--target", self._init, "--mount", "--cgroup", "--pid", "--net"]
        become = [] if user == "root" else ["runuser", "-u", user, "--"]
        clean = ["env", "-i", f"PATH={PATH}", "HOME=/mnt"]
        return run(*enter, *become, *clean, "sh", "-ec", f"cd /mnt; {script}")
