"""The installed units under a real systemd, in namespaces of its own. The tests use it too."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.measure import PATIENCE, until

_SYSTEMD = shutil.which("systemd", path="/usr/lib/systemd:/lib/systemd")


def _own_cgroup() -> str | None:
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    own = re.search("(?m)^0::(.*)", Path("/proc/self/cgroup").read_text())
    return roots[0] + own[1] if roots and own and os.access(roots[0] + own[1], os.W_OK) else None


def obstacle(build: Path) -> str | None:
    """Why this machine cannot run one."""
    if _SYSTEMD is None:
        return "systemd is not installed"
    if not (build / "cmake_install.cmake").exists():
        return "it needs the CMake build directory"
    if _own_cgroup() is None:
        return "this machine has no cgroup2 tree that may be added to"
    trial = ["unshare", "--mount", "--cgroup", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True, check=False).returncode != 0:
        return "this user cannot make namespaces"
    return None


@contextlib.contextmanager
def new_cgroup() -> Iterator[Path]:
    """For a systemd, which rearranges every process in its own."""
    cgroup = Path(tempfile.mkdtemp(prefix="mtier-test-", dir=_own_cgroup()))
    cgroup.chmod(0o755)
    try:
        yield cgroup
    finally:
        until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "systemd to end")
        for child, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(child)


class Systemd:
    """It sees `run` as /run, and mtier installed in /run/prefix."""

    def __init__(self, run: Path, launcher: int) -> None:
        self.run = run
        self.unit = "mtierd.service"
        self.socket = str(run / "mtier/mtierd.sock")
        self.config = run / "prefix/etc/mtier/mtierd.toml"
        self._inside = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().strip()

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs systemctl on `unit`."""
        enter = ["nsenter", "--target", self._inside, "--mount", "--pid"]
        systemctl = ["env", "-i", "XDG_RUNTIME_DIR=/run", "systemctl", "--user"]
        command = [*enter, *systemctl, *arguments, self.unit]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, check=False
        )

    def systemctl(self, *arguments: str) -> str:
        result = self.attempt(*arguments)
        if result.returncode != 0:
            raise RuntimeError(f"systemctl {arguments} failed: {result.stderr}{self.log()}")
        return result.stdout.strip()

    def show(self, name: str) -> str:
        return self.systemctl("show", "--value", "--property", name)

    def override(self, settings: str) -> None:
        """Adds lines to the [Service] of every unit."""
        with (self.run / "units/service.d/test.conf").open("a") as drop_in:
            drop_in.write(settings + "\n")
        unit, self.unit = self.unit, "--"
        self.systemctl("daemon-reload")
        self.unit = unit

    def signal(self, number: signal.Signals = signal.SIGKILL) -> None:
        """Returns once systemd has a new daemon ready."""
        before = self.show("MainPID")
        self.systemctl("kill", f"--signal={number.name}")
        until(
            lambda: (
                self.show("MainPID") not in (before, "0") and self.show("SubState") == "running"
            ),
            "a restart",
            pause=0.05,
        )

    def process(self) -> Path:
        """The daemon's directory in /proc."""
        return Path(f"/proc/{self._inside}/root/proc/{self.show('MainPID')}")

    def log(self) -> str:
        return (self.run / "log").read_text(errors="replace")


@contextlib.contextmanager
def running(build: Path, directory: Path, units: str = "system") -> Iterator[Systemd]:
    """Starts no unit. `units` is "system" or "user"."""
    subprocess.run(
        ["cmake", "--install", build, "--prefix", "/run/prefix"],
        env={**os.environ, "DESTDIR": str(directory)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    run = directory / "run"
    (run / "units/service.d").mkdir(parents=True)
    (run / "units/basic.target").write_text("[Unit]\n")
    (run / "units/service.d/test.conf").write_text("[Service]\nStandardOutput=append:/run/log\n")
    (run / "log").touch()
    script = Path(__file__).with_name("under_systemd.sh")
    with new_cgroup() as cgroup:
        launcher = subprocess.Popen(["sh", script, cgroup, run, str(_SYSTEMD), units])
        try:
            until((run / "systemd/private").exists, "systemd")
            systemd = Systemd(run, launcher.pid)
            # Its socket is there before it listens.
            until(lambda: systemd.attempt("show").returncode == 0, "systemd to answer", pause=0.05)
            yield systemd
        finally:
            launcher.kill()
            launcher.wait()
