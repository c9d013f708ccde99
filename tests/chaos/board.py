"""Numbers that the clients and their tormentor share, in a file that all map."""

import contextlib
import ctypes
import mmap

CLIENTS = 4


class Board(ctypes.Structure):
    # An epoch is odd during a fault in which the docs allow a loss, and rises at each end of one.
    _fields_ = (
        ("over", ctypes.c_int64),
        ("agent_epoch", ctypes.c_int64),
        ("daemon_epoch", ctypes.c_int64),
        ("steps", ctypes.c_int64 * CLIENTS),
    )

    @classmethod
    def open(cls, path):
        with open(path, "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    @contextlib.contextmanager
    def allowing_loss(self, epoch):
        setattr(self, epoch, getattr(self, epoch) + 1)
        yield
        setattr(self, epoch, getattr(self, epoch) + 1)


def disturbed(then, now):
    return now != then or now % 2 == 1
