"""The Debian packages, installed by dpkg in a throw-away copy of this machine."""

import re
import shutil
import sys

import pytest

from bench import systemd
from tests.client.test_packaging import PROGRAM, PROJECT
from tests.harness import BUILD, ROOT
from tests.packages.machine import Machine
from tests.packages.support import PYTHON, TRAIN, UNEDITED, run

pytestmark = [
    pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs dpkg-dev"),
    pytest.mark.xdist_group("debs"),
]

CONFIG = "/etc/mtier/mtierd.toml"
# A restart of mtierd restarts this, but after a stop and a start it would be gone.
WITNESS = "[Unit]\nPartOf=mtierd.service\n[Service]\nExecStart=true\nRemainAfterExit=yes\n"


@pytest.fixture(scope="module")
def debs(tmp_path_factory):
    out = tmp_path_factory.mktemp("debs")
    run(sys.executable, ROOT / "scripts/bundle/debs.py", BUILD, out)
    return {path.name.partition("_")[0]: path for path in out.iterdir()}


@pytest.fixture
def machine(debs, tmp_path):
    """With systemd running, mtier installed and started, and a member in its group."""
    if why := systemd.obstacle(BUILD):
        pytest.skip(why)
    with systemd.new_cgroup() as cgroup, Machine(tmp_path, cgroup) as machine:
        machine.add(*debs.values())
        machine.run("dpkg --install mtier_*.deb; useradd --groups mtier member")
        machine.run("systemctl --root=/ enable mtierd; systemctl start mtierd")
        yield machine


def files_of(deb):
    lines = run("dpkg-deb", "--contents", deb).splitlines()
    return {line.split()[5][1:] for line in lines if not line.startswith("d")}


def names_in(deb, field):
    return set(re.findall(r"(?:^|, )([^\s,]+)", run("dpkg-deb", "--field", deb, field)))


def test_the_two_packages_share_out_the_whole_install(debs, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", "/usr", DESTDIR=str(tmp_path))
    installed = {f"/{path.relative_to(tmp_path)}" for path in tmp_path.rglob("*") if path.is_file()}
    installed.remove("/usr/lib/mtier_python.abi3.so")  # which comes in the wheel
    runtime, dev = files_of(debs["mtier"]), files_of(debs["mtier-dev"])
    assert sorted(name.removesuffix(".gz") for name in [*runtime, *dev]) == sorted(installed)
    for_builds = r"/include/|/cmake/|\.pc$|\.proto$|/libmtier(_kernels)?\.so$"
    assert dev == {name for name in installed if re.search(for_builds, name)}


def test_libraries_are_depended_on_and_ucx_is_only_suggested(debs):
    depends = " ".join(names_in(debs["mtier"], "Depends"))
    for name in ("libc6", "libgrpc++", "libnghttp2", "libprotobuf-lite", "systemd"):
        assert name in depends
    assert not re.search("ucx|cuda|nvidia|mtier|-dev", depends)
    if (BUILD / "lib/libmtier_ucx.so").exists():
        assert "ucx" in " ".join(names_in(debs["mtier"], "Suggests"))
    assert names_in(debs["mtier-dev"], "Depends") == {"mtier"}


def test_a_member_of_the_group_trains_on_the_service(machine):
    (machine.mnt / "train.py").write_text(TRAIN)
    shutil.copytree(ROOT / "python_client/mtier", machine.mnt / "mtier")
    (machine.mnt / "mtier_native/lib").mkdir(parents=True)
    shutil.copy(BUILD / "lib/mtier_python.abi3.so", machine.mnt / "mtier_native/lib")
    assert "host" in machine.run("mtierctl banks", user="member")
    output = machine.run(f"PYTHONPATH=/opt/site-packages {PYTHON} train.py", user="member")
    assert re.search(r"trained with (/usr/lib/)?libmtier\.so\.0", output)
    (machine.mnt / "unedited.py").write_text(UNEDITED)
    command = f"PYTHONPATH=/opt/site-packages mtierctl fit -- {PYTHON} unedited.py"
    assert "fitted with /mnt/mtier" in machine.run(command, user="member")


def test_an_outside_project_builds_against_the_dev_package(machine):
    (machine.mnt / "main.c").write_text(PROGRAM)
    (machine.mnt / "CMakeLists.txt").write_text(PROJECT)
    machine.run("dpkg --install mtier-dev_*.deb")
    machine.run("cmake -GNinja -S . -B build; cmake --build build", user="member")
    machine.run("cc main.c $(pkg-config --cflags --libs mtier) -o plain", user="member")
    assert machine.run("build/outside; ./plain", user="member") == "round trip\n" * 2


def test_an_upgrade_restarts_the_service_and_keeps_the_configuration(machine):
    machine.path("/etc/systemd/system/witness.service").write_text(WITNESS)
    machine.run(f"systemctl daemon-reload; systemctl start witness; echo '# mine' >>{CONFIG}")
    main_pid = "systemctl show --value --property MainPID mtierd"
    before = machine.run(main_pid)
    machine.run("dpkg --install mtier_*.deb")
    assert machine.run(main_pid) not in (before, "0\n")
    assert machine.run("systemctl is-active witness") == "active\n"
    assert machine.path(CONFIG).read_text().endswith("# mine\n")

    machine.run("systemctl stop mtierd; dpkg --install mtier_*.deb")
    assert machine.run(main_pid) == "0\n"


def test_an_upgrade_leaves_running_a_daemon_that_holds_other_nodes_tensors(machine):
    machine.path(CONFIG).write_text('[agent]\nlisten = "127.0.0.1:0"\ntoken_file = "/mnt/token"\n')
    machine.run("umask 077; echo a token that is long enough >token; chown mtier token")
    machine.run(f"cp {CONFIG} /etc/mtier/agent.toml; systemctl restart mtierd mtier-agent")
    machine.path(CONFIG).write_text("# What is running counts, and not what will run next.\n")
    main_pids = "systemctl show --value --property MainPID mtierd mtier-agent"
    before = machine.run(main_pids)
    assert machine.run("dpkg --install mtier_*.deb").count("still runs the old version") == 2
    assert machine.run(main_pids) == before


def test_removal_stops_the_service_and_not_even_a_purge_deletes_shares(machine):
    machine.run("echo kept >file; mtierctl push file weights --bank disk", user="member")
    machine.run("dpkg --remove mtier")
    assert machine.run("systemctl is-active mtierd || :") == "inactive\n"
    assert machine.path(CONFIG).exists()

    assert "/var/cache/mtier" in machine.run("dpkg --purge mtier")
    assert machine.run("find /etc /usr/bin /usr/lib/systemd -name '*mtier*'") == ""
    machine.run("dpkg --install mtier_*.deb; systemctl start mtierd")
    machine.run("mtierctl pull weights back", user="member")
    assert (machine.mnt / "back").read_text() == "kept\n"


def test_it_installs_and_goes_where_no_systemd_runs(debs, tmp_path):
    with Machine(tmp_path) as machine:
        machine.add(*debs.values())
        assert "systemctl enable --now mtierd" in machine.run("dpkg --install *.deb")
        assert machine.run("id -gn mtier; dpkg --verify mtier mtier-dev") == "mtier\n"
        assert "host" in machine.run("mtierctl run -- mtierctl banks", user="nobody")
        assert "host" in machine.run("mtierctl fit -- mtierctl banks", user="nobody")
        machine.run(f"mtierctl fit -- {PYTHON} -c pass")  # as root, so it writes bytecode
        machine.run("dpkg --purge mtier mtier-dev")
        assert not machine.path("/usr/lib/mtier").exists()
        assert not machine.path("/usr/bin/mtierd").exists()
