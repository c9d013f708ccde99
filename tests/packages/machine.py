"""A throw-away copy of this machine, where packages can be installed and libraries deleted."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.daemon.launchers import unshared
from tests.harness import PATIENCE, ROOT, until
from tests.packages.support import run

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    """See machine.sh. Files reach it through `mnt`."""

    def __init__(self, place, cgroup=""):
        if os.geteuid() != 0 or "overlay" not in Path("/proc/filesystems").read_text():
            pytest.skip("a copy of the machine needs root and overlayfs")
        unshared("--mount", "--cgroup", "--pid", "--net", "--fork")
        self.mnt = place / "mnt"
        self.mnt.mkdir()
        self.mnt.chmod(0o777)
        script = Path(__file__).with_name("machine.sh")
        self._process = subprocess.Popen(
            ["sh", script, place, ROOT, sysconfig.get_path("purelib"), cgroup],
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

    def run(self, script, *, user="root"):
        """Runs shell commands in /mnt, and returns all that they print."""
        enter = ["nsenter", "--target", self._init, "--mount", "--cgroup", "--pid", "--net"]
        become = ["runuser", "-u", user, "--", "env", "-i", f"PATH={PATH}", "HOME=/mnt"]
        return run(*enter, *become, "sh", "-ec", f"cd /mnt; {script}")
