"""Using a disk bank through wire.py, and small drives that a test may fill, freeze and cut off."""

import contextlib
import fcntl
import hashlib
import mmap
import os
import struct
import subprocess
from pathlib import Path

from tests.daemon.launchers import unshared
from tests.daemon.wire import MEMFD, SCRATCH
from tests.harness import MIB, PATIENCE

FILE = 5
PAGE = 4096
HANDLES = {"accepted_handles": [MEMFD, FILE]}

LOOP_MAJOR = 7
FIFREEZE, FITHAW = 0xC0045877, 0xC0045878
EXT4_IOC_SHUTDOWN, NOLOGFLUSH = 0x8004587D, 2


def disk(path, size="16MiB", name="ssd"):
    return f"name={name},kind=disk,size={size},path={path}"


def file_name(name, uid=None):
    digest = hashlib.sha256(name.encode()).hexdigest()
    return f"{os.geteuid() if uid is None else uid}-{digest}.share"


def names_in(directory):
    return sorted(path.name for path in directory.iterdir())


def write(file, data):
    """From aligned memory and in whole pages, as O_DIRECT demands."""
    with mmap.mmap(-1, -(-len(data) // PAGE) * PAGE) as pages:
        pages[: len(data)] = data
        assert os.pwrite(file.fileno(), pages, 0) == len(pages)


def read(file, size=PAGE):
    """Leaves out the zeros at the end."""
    with mmap.mmap(-1, size) as pages:
        assert os.preadv(file.fileno(), [pages], 0) == size
        return pages[:].rstrip(b"\0")


def lease(client, lease_id, size, **fields):
    """Returns the segment's file."""
    client.ask(lease_id, size, **HANDLES, **fields).result()
    return client.descriptor(lease_id)


def fill(client, lease_id, data, size=None, **fields):
    with lease(client, lease_id, size or len(data), **fields) as file:
        write(file, data)


def publish(client, name, data, size=None, bank_id=0, **fields):
    fill(client, SCRATCH, data, size, bank_id=bank_id)
    return client.call("Publish", lease_id=SCRATCH, name=name.encode(), **fields).share


def attach(client, lease_id, name):
    """Returns the reply and the file."""
    return client.attach(lease_id, name, **HANDLES), client.descriptor(lease_id, "rb")


def fetch(client, name):
    reply, file = attach(client, SCRATCH, name)
    with file:
        data = read(file, reply.segment.size_bytes)
    client.release(SCRATCH)
    return data


class Drive:
    """A file system of 32 MiB in a mount namespace of its own, which ends with the test process.

    A daemon started behind `prefix` has it at `inside`, and the test has it at `path`.
    """

    def __init__(self, directory, kind="ext4"):
        self.inside = directory / "drive"
        self.inside.mkdir()
        self._source = ["-t", "tmpfs", "-o", "size=32M", "none"]
        if kind == "ext4":
            image = directory / "drive.img"
            with image.open("wb") as file:
                file.truncate(32 * MIB)
            subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-m", "0", image], check=True)
            # The journal is then written only when someone asks.
            self._source = ["-o", "loop,commit=3600,noauto_da_alloc", image]
        keep = 'echo; cat; ! mountpoint -q "$0" || fsfreeze --unfreeze "$0" 2>/dev/null'
        self._keeper = subprocess.Popen(
            [*unshared("--mount"), "sh", "-c", keep, self.inside],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._keeper.stdout.readline()
        self.prefix = ["nsenter", "--mount", "--target", str(self._keeper.pid)]
        self.path = Path(f"/proc/{self._keeper.pid}/root{self.inside}")
        self._run("mount", *self._source, self.inside)

    def _run(self, *command):
        subprocess.run([*self.prefix, *command], check=True, timeout=PATIENCE)

    def _control(self, request, argument=0):
        root = os.open(self.path, os.O_RDONLY)
        try:
            # These calls must never reach a file system that the test did not make.
            device = os.fstat(root).st_dev
            assert os.major(device) == LOOP_MAJOR
            assert device != self.inside.stat().st_dev
            fcntl.ioctl(root, request, struct.pack("I", argument))
        finally:
            os.close(root)

    def free_bytes(self):
        status = os.statvfs(self.path)
        return status.f_bavail * status.f_frsize

    def fill_up(self):
        """Returns the file that takes all the room."""
        ballast = self.path / "ballast"
        with ballast.open("wb", buffering=0) as file:
            for size in (MIB, PAGE):
                with contextlib.suppress(OSError):
                    while file.write(bytes(size)):
                        pass
                os.fsync(file.fileno())
        return ballast

    @contextlib.contextmanager
    def frozen(self):
        """Holds up every write."""
        self._control(FIFREEZE)
        try:
            yield
        finally:
            self._control(FITHAW)

    def cut_power(self):
        """Loses whatever has not reached the drive. All its users must end before `remount`."""
        self._control(EXT4_IOC_SHUTDOWN, NOLOGFLUSH)

    def remount(self):
        self._run("umount", self.inside)
        self._run("mount", *self._source, self.inside)

    def close(self):
        self._keeper.communicate(timeout=PATIENCE)
