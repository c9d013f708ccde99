"""The file that pull writes is whole, or is not there."""

import os
import signal
import stat
import struct

import pytest

from tests.ctl.support import ctl, output, refusal, usable, with_tmpfs
from tests.ctl.terminal import Terminal
from tests.harness import MIB


@pytest.fixture(autouse=True)
def blob(daemon, make_file):
    source = make_file()
    output("push", source, "blob", "--socket", daemon.socket)
    return source.read_bytes()


@pytest.fixture
def old(out):
    (out / "file").write_bytes(b"old")
    return out / "file"


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def without_unnamed_files():
    """With no /proc they cannot be given a name, so pull does as it does on NFS."""
    return with_tmpfs("/proc", MIB)


@pytest.mark.parametrize("before", [{}, {"file": b"old"}], ids=["new", "existing"])
def test_a_killed_pull_leaves_the_directory_as_it_was(out, before):
    for name, data in before.items():
        (out / name).write_bytes(data)
    with Terminal("pull", "blob", out / "file") as pull:
        pull.await_first_chunk()
        pull.process.send_signal(signal.SIGKILL)
    assert contents(out) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_pull_removes_its_temporary_file(out, old, number):
    prefix = [*without_unnamed_files(), "env", "--default-signal"]
    with Terminal("pull", "blob", old, prefix=prefix) as pull:
        pull.await_first_chunk()
        assert len(os.listdir(out)) == 2
        pull.process.send_signal(number)
        assert pull.finish()[0] == -number
    assert contents(out) == {"file": b"old"}


def test_a_temporary_file_becomes_the_target(out, old, blob):
    output("pull", "blob", old, prefix=without_unnamed_files())
    assert contents(out) == {"file": blob}


def test_a_full_disk_leaves_the_old_file(out):
    script = f'cd "{out}" && echo old >file && "$@"; echo $?; ls -A; cat file'
    result = ctl("pull", "blob", "file", prefix=with_tmpfs(out, 5 * MIB, script))
    assert result.stdout.split() == ["1", "file", "old"]
    assert "9.0 MiB" in result.stderr
    assert "No space left" in result.stderr


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_limit_on_file_size_leaves_the_old_file(out, old, unnamed):
    prefix = [*([] if unnamed else without_unnamed_files()), "prlimit", f"--fsize={5 * MIB}"]
    assert "ulimit -f" in refusal("pull", "blob", old, prefix=prefix)
    assert contents(out) == {"file": b"old"}


def test_a_new_file_follows_the_umask(out):
    output("pull", "blob", out / "file", prefix=["sh", "-c", 'umask 027; exec "$@"', "sh"])
    assert stat.S_IMODE((out / "file").stat().st_mode) == 0o640


def test_a_replaced_file_keeps_its_owner_and_mode(out, old, blob):
    owner = (41001, 41002) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    os.chown(old, *owner)
    old.chmod(0o660)
    output("pull", "blob", old)
    status = old.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o660)
    assert contents(out) == {"file": blob}


def test_a_replaced_file_keeps_its_access_list(old):
    # Tag, permissions and id: the owner, one named reader, the group, the mask and the rest.
    entries = [(1, 6, -1), (2, 4, 41001), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(old, "system.posix_acl_access", acl)
    except OSError as error:
        pytest.skip(f"no access lists here: {error}")
    output("pull", "blob", old)
    assert os.getxattr(old, "system.posix_acl_access") == acl


def test_a_write_protected_file_is_refused(out, old):
    old.chmod(0o444)
    plain = ("setpriv", "--inh-caps=-all", "--bounding-set=-dac_override")
    prefix = usable(*plain) if os.geteuid() == 0 else ()
    assert "Permission denied" in refusal("pull", "blob", old, prefix=prefix)
    assert contents(out) == {"file": b"old"}


def test_a_symbolic_link_stays_and_its_target_is_replaced(tmp_path, out, old, blob):
    link = tmp_path / "link"
    link.symlink_to(old.relative_to(tmp_path))
    output("pull", "blob", link)
    assert link.is_symlink()
    assert contents(out) == {"file": blob}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.symlink_to("."), "not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "link to nothing"),
        (lambda path: path.symlink_to(path.name), "symbolic links"),
    ],
    ids=["fifo", "directory", "link_to_directory", "dangling_link", "loop"],
)
def test_only_a_regular_file_is_replaced(out, make, reason):
    make(out / "target")
    inode = (out / "target").lstat().st_ino
    assert reason in refusal("pull", "blob", out / "target")
    assert [(path.name, path.lstat().st_ino) for path in out.iterdir()] == [("target", inode)]


def test_a_fifo_that_appears_during_the_pull_is_not_replaced(out):
    with Terminal("pull", "blob", out / "target") as pull:
        pull.await_first_chunk()
        os.mkfifo(out / "target")
        assert pull.finish()[0] == 1
    assert (out / "target").is_fifo()


@pytest.mark.parametrize("path", ["none/file", "none/"])
def test_a_missing_directory_is_refused(out, path):
    assert "No such file" in refusal("pull", "blob", f"{out}/{path}")
    assert contents(out) == {}


def test_a_file_may_have_the_longest_name(out, blob):
    for _ in ("new", "replaced"):
        output("pull", "blob", out / ("n" * 255))
    assert contents(out) == {"n" * 255: blob}
