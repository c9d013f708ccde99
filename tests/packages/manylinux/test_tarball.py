"""The service from the tarball, on Debian 11, where the Debian packages do not install."""

import re
import tarfile
import zipfile

import pytest

from bench import systemd
from tests.harness import ROOT
from tests.packages.machine import Machine
from tests.packages.manylinux.support import DEBIAN_11, PYTHON
from tests.packages.support import TRAIN

CONFIG = "/etc/mtier/mtierd.toml"


def documented(heading):
    """The first commands under a heading of the manual."""
    page = (ROOT / "docs/installing.md").read_text()
    commands = re.search(rf"(?s)# {heading}\n.*?```sh\n(.*?)```", page)[1].replace("sudo ", "")
    # The machine's systemd is a user's, which would put the link elsewhere.
    enable = r"systemctl --root=/ enable \1; systemctl start \1"
    return re.sub(r"systemctl enable --now (\w+)", enable, commands)


@pytest.fixture(scope="module")
def tarball(wheel):
    [path] = wheel.parent.glob("mtier-*-manylinux*.tar.gz")
    return path


@pytest.fixture
def machine(tarball, tmp_path):
    with systemd.new_cgroup() as cgroup, Machine(tmp_path, cgroup, DEBIAN_11) as machine:
        machine.add(tarball)
        machine.run(f"useradd member; USER=member; {documented('The service from the tarball')}")
        yield machine


def test_its_binaries_are_the_wheels(wheel, tarball):
    with zipfile.ZipFile(wheel) as theirs, tarfile.open(tarball) as ours:
        binaries = [name for name in ours.getnames() if re.match(r"bin/|lib/.*\.so", name)]
        assert {"bin/mtierd", "bin/mtierctl", "lib/libmtier.so.0"} < set(binaries)
        for name in binaries:
            assert ours.extractfile(name).read() == theirs.read(f"mtier_native/{name}")
        assert {(member.uid, member.mode & 0o26) for member in ours} == {(0, 0o4)}


def test_a_member_of_the_group_trains_on_the_service(machine, wheel):
    main_pid = "$(systemctl show --value --property MainPID mtierd)"
    assert machine.run(f"stat --format %U /proc/{main_pid}") == "mtier\n"
    assert re.search("(?s)host.*disk", machine.run("mtierctl banks", user="member"))
    machine.install_wheel(wheel, PYTHON, user="member")
    (machine.mnt / "train.py").write_text(TRAIN)
    assert "trained with /mnt/venv" in machine.run("venv/bin/python train.py", user="member")


def test_an_upgrade_keeps_the_configuration_and_the_shares_in_memory(machine):
    machine.run("echo kept >file; mtierctl push file weights --bank host", user="member")
    machine.run(f"echo '# mine' >>{CONFIG}")
    main_pid = "systemctl show --value --property MainPID mtierd"
    before = machine.run(main_pid)
    machine.run(documented("Upgrading"))
    assert machine.run(main_pid) not in (before, "0\n")
    assert machine.path(CONFIG).read_text().endswith("# mine\n")
    machine.run("mtierctl pull weights back", user="member")
    assert (machine.mnt / "back").read_text() == "kept\n"


def test_removal_leaves_only_the_configuration(machine):
    machine.run(documented("Removing").replace("disable --now", "stop"))
    assert machine.run("find /usr/local -type f") == ""
    assert machine.path(CONFIG).exists()
