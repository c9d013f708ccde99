"""What `cmake --install` puts in place for the service."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.daemon.wire import run_mtierd
from tests.harness import BUILD, FAKE_CUDA, PATIENCE, ROOT, on_fake_driver

pytestmark = pytest.mark.skipif(
    not (BUILD / "cmake_install.cmake").exists(), reason="needs the CMake build directory"
)

UNIT = "lib/systemd/system/mtierd.service"
UNITS = ("system/mtierd", "system/mtier-agent", "system/mtier-gpu-devices", "user/mtierd")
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
    units = {f"{prefix}/lib/systemd/{name}.service" for name in UNITS}
    samples = {config, f"{etc}/mtier/agent.toml"}
    manuals = {file for file in files if "/share/man/" in file}
    assert files - plugins - manuals == {
        daemon,
        f"{prefix}/lib/sysusers.d/mtier.conf",
        *units,
        *samples,
    }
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
    for name in UNITS:
        unit = tmp_path / prefix / f"lib/systemd/{name}.service"
        assert "mtier" not in run("systemd-analyze", "verify", "--man=no", unit)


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
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text("a token that is long enough for an agent")
    result = run_mtierd("--check", "--config", full, env=on_fake_driver())
    assert re.search('bank 1 "spare".*overflows to "host"', result.stdout), result
