"""What `cmake --install` puts in place, and the unit under a real systemd."""

import os
import re
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.daemon.disks import fetch, publish
from tests.daemon.launchers import unshared
from tests.daemon.wire import run_mtierd
from tests.harness import BUILD, FAKE_CUDA, MIB, PATIENCE, ROOT, on_fake_driver, until

pytestmark = pytest.mark.skipif(
    not (BUILD / "cmake_install.cmake").exists(), reason="needs the CMake build directory"
)

UNIT = "lib/systemd/system/mtierd.service"
SYSTEMD = shutil.which("systemd", path="/usr/lib/systemd:/lib/systemd")
needs_systemd = pytest.mark.skipif(not SYSTEMD, reason="systemd is not installed")


def run(*command, **options):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, check=False, **options
    )
    assert result.returncode == 0, result
    return result.stdout + result.stderr


def install(prefix, destdir="", cwd=None):
    command = ["cmake", "--install", BUILD, "--component", "daemon", "--prefix", prefix]
    run(*command, env={**os.environ, "DESTDIR": str(destdir)}, cwd=cwd)


def files_under(root):
    return {f"/{path.relative_to(root)}" for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("prefix", "etc"),
    [("/usr", "/etc"), ("/usr/local", "/etc"), ("/usr/local/", "/etc"), ("/opt/m", "/opt/m/etc")],
)
def test_each_prefix_gets_its_files_and_a_unit_that_points_at_them(tmp_path, prefix, etc):
    install(prefix, destdir=tmp_path)
    prefix = prefix.rstrip("/")
    daemon, unit, config = f"{prefix}/bin/mtierd", f"{prefix}/{UNIT}", f"{etc}/mtier/mtierd.toml"
    files = files_under(tmp_path)
    plugins = {file for file in files if file.endswith("/libmtier_ucx.so")}
    assert len(plugins) == (BUILD / "lib/libmtier_ucx.so").exists()
    assert files - plugins == {daemon, unit, config, f"{prefix}/lib/sysusers.d/mtier.conf"}
    assert f"\nExecStart={daemon} --config {config}\n" in Path(f"{tmp_path}{unit}").read_text()


def test_an_edited_configuration_survives_another_install(tmp_path):
    install("/usr", destdir=tmp_path)
    config = tmp_path / "etc/mtier/mtierd.toml"
    config.write_text("# mine\n")
    install("/usr", destdir=tmp_path)
    assert config.read_text() == "# mine\n"


@needs_systemd
@pytest.mark.parametrize("prefix", [".venv", "my 100% env"])
def test_a_relative_prefix_keeps_everything_and_its_unit_verifies(tmp_path, prefix):
    install(prefix, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [prefix]
    assert (tmp_path / prefix / "etc/mtier/mtierd.toml").is_file()
    # This also checks that ExecStart names a program that is there.
    assert "mtierd" not in run("systemd-analyze", "verify", tmp_path / prefix / UNIT)


def test_the_sample_is_valid_as_it_is_and_with_every_example_switched_on(tmp_path):
    sample = ROOT / "systemd" / "mtierd.toml"
    plain = run_mtierd("--check", "--config", sample).stdout
    assert re.search('bank 0 "host".*overflows to "disk"', plain)
    if not FAKE_CUDA.exists():
        pytest.skip("built without GPU support")
    full = tmp_path / "full.toml"
    text = re.sub(r"(?m)^#(?=\S)", "", sample.read_text())
    text = re.sub("/mnt/nvme|/etc/mtier", str(tmp_path), text)
    full.write_text(re.sub(r"dpu0|192\.0\.2\.1", "127.0.0.1", text))
    (tmp_path / "token").write_text("a token that is long enough for an agent")
    result = run_mtierd("--check", "--config", full, env=on_fake_driver())
    assert re.search('bank 1 "spare".*overflows to "host"', result.stdout), result


@pytest.fixture
def new_cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    own = re.search("(?m)^0::(.*)", Path("/proc/self/cgroup").read_text())
    if not (roots and own and os.access(roots[0] + own[1], os.W_OK)):
        pytest.skip("this machine has no cgroup2 tree that the test may add to")
    cgroup = Path(tempfile.mkdtemp(prefix="mtier-test-", dir=roots[0] + own[1]))
    cgroup.chmod(0o755)
    yield cgroup
    until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "systemd to end")
    for directory, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(directory)


@needs_systemd
def test_systemd_finds_it_ready_and_restarts_it(tmp_path, new_cgroup, cleanup, connect):
    unshared("--mount", "--cgroup", "--pid", "--fork", "--mount-proc")
    install("/run/prefix", destdir=tmp_path)
    runtime = tmp_path / "run"
    (runtime / "units").mkdir()
    (runtime / "units/basic.target").write_text("[Unit]\n")
    script = Path(__file__).with_name("under_systemd.sh")
    manager = cleanup.enter_context(subprocess.Popen(["sh", script, new_cgroup, runtime, SYSTEMD]))
    cleanup.callback(manager.kill)

    def systemctl(*arguments):
        assert manager.poll() is None
        (inside,) = Path(f"/proc/{manager.pid}/task/{manager.pid}/children").read_text().split()
        enter = ["nsenter", "--target", inside, "--mount", "--pid"]
        command = [*enter, "env", "-i", "XDG_RUNTIME_DIR=/run", "systemctl", "--user"]
        return run(*command, *arguments, "mtierd.service").strip()

    def show(name):
        return systemctl("show", "--value", "--property", name)

    until(lambda: manager.poll() is not None or (runtime / "systemd/private").exists(), "systemd")
    # This returns once the daemon has said that it is ready, so nothing below waits for it.
    systemctl("start")
    path = runtime / "mtier/mtierd.sock"
    client = connect(path)
    assert client.call("GetStatus").pid == int(show("MainPID"))
    assert client.lease(1, MIB).size_bytes == MIB
    publish(client, "w", b"kept", bank_id=1)
    uid, gid = re.search(r"mtier:x:(\d+):(\d+)", (runtime / "root/etc/passwd").read_text()).groups()
    status = path.stat()
    assert (status.st_uid, status.st_gid) == (int(uid), int(gid))
    assert stat.S_IMODE(status.st_mode) == 0o660

    systemctl("kill", f"--signal={signal.SIGKILL.name}")
    until(lambda: show("NRestarts") == "1" and show("ActiveState") == "active", "a restart")
    again = connect(path)
    assert again.welcome.boot_id != client.welcome.boot_id
    assert fetch(again, "w") == b"kept"

    systemctl("stop")
    assert show("Result") == "success"
    assert not list(path.parent.iterdir())
