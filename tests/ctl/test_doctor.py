"""doctor, with each fault made for real or shown to it in a mount namespace."""

import grp
import os
import pwd
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ctl.findings import doctor, found, tree
from tests.ctl.support import holder, output, shared_library, usable
from tests.ctl.terminal import on_terminal
from tests.daemon.launchers import refusing, seeing, unshared
from tests.harness import MIB, PATIENCE

RAM = "name=ram,kind=host,size=64MiB,reserve=0"


def test_a_sound_daemon_passes(daemon):
    checks = doctor(daemon)
    assert found(checks["daemon"], "ok", f"pid {daemon.pid}")
    assert found(checks["socket"], "ok", daemon.socket, "0660")
    assert found(checks["version"], "ok")
    assert [finding["status"] for finding in checks["bank"]] == ["ok", "ok"]
    assert "\n0 failures, " in output("doctor")


def test_with_no_daemon_the_machine_is_checked_all_the_same(tmp_path):
    checks = doctor(status=3, env={"MTIER_SOCKET": str(tmp_path / "none.sock")})
    assert found(checks["daemon"], "failed", "none.sock", "systemctl enable --now mtierd")
    assert {"huge pages", "open files", "locked memory", "memory", "cuda"} <= set(checks)


def test_a_killed_daemon_is_told_from_one_that_never_ran(daemon):
    daemon.stop(signal.SIGKILL)
    assert found(doctor(daemon, status=3)["daemon"], "failed", "left behind", "journalctl")


def test_a_socket_mounted_without_its_directory_is_explained(daemon, tmp_path):
    os.link(daemon.socket, tmp_path / "alone.sock")
    checks = doctor(status=3, env={"MTIER_SOCKET": str(tmp_path / "alone.sock")})
    assert found(checks["daemon"], "failed", "mount the socket's directory")


def test_a_stuck_daemon_fails(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    checks = doctor(daemon, status=1, env={"MTIER_TIMEOUT": "0.05"})
    assert found(checks["daemon"], "failed", "did not answer")


@pytest.mark.parametrize(
    ("user", "mode", "remedy"),
    [
        ("nobody", 0o660, "usermod -aG daemon nobody"),
        ("daemon", 0o660, "newgrp daemon"),
        ("nobody", 0o600, "socket_mode"),
    ],
)
def test_a_user_who_is_kept_out_is_told_how_to_get_in(daemon, user, mode, remedy):
    # It may read the build, wherever that is, and write nothing.
    caps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    ids = [f"--reuid={pwd.getpwnam(user).pw_uid}", "--regid=41001", "--clear-groups"]
    prefix = usable("setpriv", *ids, *caps)
    for path in (daemon.socket, f"{daemon.socket}.fd"):
        os.chown(path, -1, grp.getgrnam("daemon").gr_gid)
        os.chmod(path, mode)
    assert found(doctor(daemon, status=1, prefix=prefix)["socket"], "failed", remedy)


def test_a_directory_that_keeps_the_user_out_is_named(start_daemon, tmp_path):
    prefix = usable("setpriv", "--bounding-set=-dac_override,-dac_read_search")
    daemon = start_daemon(RAM)
    tmp_path.chmod(0o600)
    checks = doctor(daemon, status=1, prefix=prefix)
    tmp_path.chmod(0o700)
    assert found(checks["socket"], "failed", f'may not enter "{tmp_path}"', "chmod")


def test_a_socket_open_to_all_is_noted(start_daemon):
    daemon = start_daemon(RAM, flags=["--socket-mode", "0666"])
    assert found(doctor(daemon)["socket"], "note", "any user")


def test_another_version_is_a_warning(daemon, tmp_path):
    other = shared_library(tmp_path / "v.so", 'const char* mtier_version(void) { return "9.9"; }')
    checks = doctor(daemon, env={"LD_PRELOAD": str(other)})
    assert found(checks["version"], "warning", "libmtier 9.9", "systemctl restart")


def test_another_protocol_fails(tmp_path, monkeypatch):
    def refuse():
        words = b"speaks version 2"
        refusal = bytes([0x08, 9, 0x12, len(words)]) + words  # UNSUPPORTED, and its message
        with side.accept()[0] as peer:
            peer.recv(4096)
            peer.send(bytes([0x12, len(refusal)]) + refusal)

    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side, ThreadPoolExecutor() as pool:
        side.bind("new.sock.fd")
        side.listen()
        side.settimeout(PATIENCE)
        pool.submit(refuse)
        checks = doctor(status=1, env={"MTIER_SOCKET": "new.sock"})
    assert found(checks["version"], "failed", "speaks version 2")


@pytest.mark.parametrize(
    ("call", "banks", "remedy"),
    [
        ("MADV_COLLAPSE", '"ram"', "huge_pages"),
        ("mbind", '"ram"', "SYS_NICE"),
        ("pidfd_open", '"ram", "ssd"', "seccomp"),
        ("O_DIRECT", '"ssd"', "ext4"),
        ("O_TMPFILE", '"ssd"', "ext4"),
        ("fallocate", '"ssd"', "ext4"),
        ("F_SETLEASE", '"ssd"', "leases-enable"),
    ],
)
def test_each_fall_back_is_shown_once_with_its_remedy(start_daemon, tmp_path, call, banks, remedy):
    ssd = f"name=ssd,kind=disk,size=64MiB,path={tmp_path / 'ssd'}"
    daemon = start_daemon(f"{RAM},numa_node=0", ssd, prefix=refusing(call))
    shown = [finding for finding in doctor(daemon)["fall-back"] if call in finding["message"]]
    assert len(shown) == 1
    assert found(shown, "warning", f"{banks} fell back", remedy)


def test_an_offline_bank_fails(start_daemon, tmp_path):
    token = tmp_path / "token"
    token.write_text("a token for this test")
    token.chmod(0o600)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        daemon = start_daemon(RAM, f"name=far,kind=dpu,address={address},token_file={token}")
        checks = doctor(daemon, status=1)
    assert found(checks["bank"], "failed", '"far" is offline', address, "agent runs")


def test_a_bank_over_its_size_is_a_warning(daemon):
    with holder(daemon, 32 * MIB, "train"):
        output("resize", "ram", "16MiB")
        assert found(doctor(daemon)["bank"], "warning", "32.0 MiB are leased", "resize")


def test_refused_huge_pages_are_a_warning(daemon, tmp_path):
    checks = doctor(daemon, prefix=refusing("MADV_COLLAPSE"))
    assert found(checks["huge pages"], "warning", "Linux 6.1")
    mm = tree(tmp_path / "mm", {"transparent_hugepage/shmem_enabled": "never [deny] force\n"})
    checks = doctor(daemon, prefix=seeing(mm, "/sys/kernel/mm"))
    assert found(checks["huge pages"], "warning", "deny", "echo never")


def test_few_open_files_are_a_warning_for_jobs_and_for_the_daemon(start_daemon):
    daemon = start_daemon(RAM, prefix=["prlimit", "--nofile=300"])
    findings = doctor(daemon, prefix=["prlimit", "--nofile=200"])["open files"]
    assert found(findings, "warning", "200 for jobs", "ulimit -n")
    assert found(findings, "warning", "300 for mtierd", "LimitNOFILE")


@pytest.mark.parametrize(("files", "status"), [({}, "ok"), ({"infiniband/mlx5_0": ""}, "warning")])
def test_locked_memory_matters_only_with_rdma(daemon, tmp_path, files, status):
    prefix = [*seeing(tree(tmp_path / "class", files), "/sys/class"), "prlimit", "--memlock=65536"]
    assert found(doctor(daemon, prefix=prefix)["locked memory"], status, "64.0 KiB", "RDMA")


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/a/b", "a/memory.max"),
        ("0::/a/b", "a/b/memory.high"),
        ("4:memory:/a", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_host_banks_beyond_the_daemons_cgroup_are_a_warning(daemon, tmp_path, groups, file):
    limits = tree(tmp_path / "cgroup", {"a/b/memory.max": "max\n", file: f"{100 * MIB}\n"})
    process = tree(tmp_path / "process", {"cgroup": f"{groups}\n"})
    prefix = [*seeing(limits, "/sys/fs/cgroup"), *seeing(process, f"/proc/{daemon.pid}")]
    checks = doctor(daemon, prefix=prefix)
    assert found(checks["memory"], "warning", "160.0 MiB", "100.0 MiB", "MemoryMax")


def test_a_daemon_in_another_pid_namespace_is_not_taken_for_another_process(daemon):
    checks = doctor(daemon, prefix=unshared("--map-root-user", "--pid", "--fork"))
    assert found(checks["memory"], "note", "PID namespace")
    assert len(checks["open files"]) == 1


def test_the_report_is_wrapped_to_the_terminal(start_daemon):
    daemon = start_daemon(RAM, prefix=refusing("pidfd_open"))
    lines = on_terminal("doctor", "--socket", daemon.socket, NO_COLOR="1").splitlines()
    assert "seccomp" in "".join(lines)
    assert all(len(line) <= 80 for line in lines if daemon.socket not in line)
