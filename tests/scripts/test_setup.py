"""What the scripts do when things go wrong, on a copy, with stand-ins for the installers."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.fixture
def checkout(tmp_path):
    path = tmp_path / "a checkout"
    for name in ("scripts", ".ci"):
        shutil.copytree(ROOT / name, path / name)
    (path / "python_client").mkdir()
    shutil.copy(ROOT / "python_client/mtier_startup.pth", path / "python_client")
    return path


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run(command, path="/usr/bin:/bin"):
    variables = {"PATH": str(path), "PYTHON": sys.executable}
    return subprocess.run(
        command, cwd="/", env=variables, capture_output=True, text=True, check=False
    )


def call(checkout, commands):
    """Runs functions of scripts/lib as scripts/setup does."""
    program = f'source "$0/scripts/lib/common.sh"; source scripts/lib/venv.sh; {commands}'
    return run(["bash", "-c", program, checkout])


@pytest.mark.parametrize("sudo", [None, "exit 1"], ids=["no sudo", "sudo refuses"])
def test_user_who_cannot_install_is_told_which_packages(checkout, tmp_path, sudo):
    tools = tmp_path / "tools"
    write_program(tools / "id", "echo 1000")
    write_program(tools / "dpkg-query", "echo installed cmake; echo config-files ccache; exit 1")
    if sudo:
        write_program(tools / "sudo", sudo)
    for name in ("bash", "dirname", "flock", "nproc", "realpath"):
        (tools / name).symlink_to(shutil.which(name))
    result = run([checkout / "scripts/setup"], path=tools)
    assert result.returncode == 1
    listed = set(result.stderr.rpartition("apt-get install")[2].split())
    assert {"ccache", "libgrpc++-dev"} <= listed
    assert not {"cmake", "clang-tidy"} & listed
    assert result.stdout == ""


def test_unknown_option_shows_the_usage(checkout):
    result = run([checkout / "scripts/setup", "--test"])
    assert result.returncode == 2
    assert result.stderr.startswith("Usage: scripts/setup")


def test_venv_is_kept_until_it_is_moved_broken_or_unfinished(checkout):
    assert call(checkout, "create_venv").returncode == 0
    assert call(checkout, "venv_is_usable").returncode == 0

    moved = checkout.rename(checkout.with_name("moved"))
    assert call(moved, "venv_is_usable").returncode != 0
    moved.rename(checkout)

    (checkout / ".venv/creating").touch()
    assert call(checkout, "venv_is_usable").returncode != 0
    (checkout / ".venv/creating").unlink()

    (checkout / ".venv/bin/python").unlink()
    assert call(checkout, "venv_is_usable").returncode != 0


def test_interrupted_install_is_done_again_though_it_looks_complete(checkout):
    (checkout / "scripts/requirements/run.txt").write_text("some-name==1.0\n")
    pip = checkout / ".venv/bin/python"
    install = "site_packages=.venv; install_requirements run"

    write_program(pip, "mkdir .venv/some_name-1.0.dist-info; exit 1")
    assert "pip cannot install" in call(checkout, install).stderr
    write_program(pip, 'echo "$@"')
    assert "--ignore-installed" in call(checkout, install).stdout
    finished = call(checkout, install)
    assert (finished.returncode, finished.stdout) == (0, "")


@pytest.mark.parametrize("failing", [None, "test", "sanitize", "lint"])
def test_ci_runs_every_stage_and_fails_if_any_does(checkout, failing):
    for name in ("setup", "test", "sanitize", "lint"):
        write_program(checkout / "scripts" / name, f"echo {name}; exit {int(name == failing)}")
    result = run(["bash", checkout / ".ci/run"])
    assert result.stdout == "setup\ntest\nsanitize\nlint\n"
    assert result.returncode == (failing is not None)
