"""Debian's Slurm and mtier's package, on one node that is a throw-away copy of this machine."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from bench import systemd
from tests.harness import BUILD, ROOT, until
from tests.packages.machine import Machine
from tests.packages.support import PYTHON, run

HERE = Path(__file__).parent
PACKAGES = ["munge", "slurm-client", "slurmctld", "slurmd"]


@contextlib.contextmanager
def _in_child_cgroup(controller):
    """A machine that starts meanwhile sees this child as the root, so Slurm can reach no other."""
    line = re.search(rf"(?m)^\d+:{controller}:/(.*)", Path("/proc/self/cgroup").read_text())
    own = line and Path("/sys/fs/cgroup", controller, line[1])
    if not own or not os.access(own, os.W_OK):
        pytest.skip(f"this machine has no {controller} cgroup of version 1 that may be added to")
    child = Path(tempfile.mkdtemp(prefix="mtier-test-", dir=own))
    child.chmod(0o755)
    try:
        (child / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (own / "cgroup.procs").write_text(str(os.getpid()))
        for directory, _, _ in os.walk(child, topdown=False):
            until(lambda at=directory: not Path(at, "tasks").read_text(), "the machine to end")
            os.rmdir(directory)


def _install(machine, place):
    (place / "partial").mkdir(parents=True)
    only_fetch = ["--download-only", "--reinstall", "--option", f"Dir::Cache::archives={place}"]
    run("apt-get", "install", "--yes", "--no-install-recommends", *only_fetch, *PACKAGES)
    run(sys.executable, ROOT / "scripts/bundle/debs.py", BUILD, place / "mtier")
    machine.add(*place.glob("*.deb"), *place.glob("mtier/mtier_*.deb"))
    machine.add(HERE / "install.sh", HERE / "slurm.conf")
    machine.run("sh install.sh")

    shutil.copytree(ROOT / "python_client/mtier", machine.mnt / "mtier")
    (machine.mnt / "mtier_native/lib").mkdir(parents=True)
    shutil.copy(BUILD / "lib/mtier_python.abi3.so", machine.mnt / "mtier_native/lib")
    machine.run(f"ln -sf {PYTHON} /usr/bin/python")


def start_slurm(machine, proctrack="cgroup"):
    machine.run(f"sed s,proctrack/cgroup,proctrack/{proctrack}, slurm.conf >/etc/slurm/slurm.conf")
    machine.run("systemctl restart slurmctld slurmd")
    until(lambda: machine.run("sinfo --noheader --format=%T || :") == "idle\n", "the node")


@contextlib.contextmanager
def running(place):
    """Yields the machine, with the service stopped. alice and bob may use it, and outsider not."""
    if why := systemd.obstacle(BUILD):
        pytest.skip(why)
    with (
        _in_child_cgroup("memory"),
        _in_child_cgroup("freezer"),
        systemd.new_cgroup() as cgroup,
        Machine(place, cgroup) as machine,
    ):
        _install(machine, place / "packages")
        start_slurm(machine)
        yield machine
