"""Other processes. They are forks, which spares each the import of PyTorch."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch

import mtier


class Child:
    def __init__(self, pid: int, pipe: socket.socket) -> None:
        self.pid, self._pipe = pid, pipe

    def begin(self, task: int = 0) -> None:
        self._pipe.send(bytes([task]))

    def finish(self) -> None:
        if not self._pipe.recv(1):
            raise RuntimeError("a child process failed")

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def await_exit(self) -> None:
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)


@contextlib.contextmanager
def child(*tasks: Callable[[], object]) -> Iterator[Child]:
    """It does each task when told to, and keeps the results until it is killed."""
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            torch.set_num_threads(1)  # OpenMP's threads are not there
            results = []
            while task := theirs.recv(1):
                results.append(tasks[task[0]]())
                theirs.send(b"\n")
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    theirs.close()
    try:
        yield Child(pid, ours)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        ours.close()


def together(children: Sequence[Child], task: int = 0) -> None:
    for each in children:
        each.begin(task)
    for each in children:
        each.finish()


@contextlib.contextmanager
def holding(take: Callable[[], object]) -> Iterator[Child]:
    with child(take) as holder:
        together([holder])
        yield holder


def faulted_memfd(size: int) -> mmap.mmap:
    descriptor = os.memfd_create("baseline")
    os.ftruncate(descriptor, size)
    return mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def mapped_lease(size: int) -> mtier.RemoteTensor:
    remote = mtier.allocate([size], torch.uint8)
    remote.as_tensor()[:: mmap.PAGESIZE] = 1
    return remote
