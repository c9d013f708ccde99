"""The far side of a Worker, and what the text that it runs may use."""

import ast
import ctypes
import os
import signal
import textwrap
import traceback

import torch

import mtier
from tests.harness import KIB, MIB, until


def pattern(size, seed):
    """Bytes that any process can make again, and in which no two words agree."""
    return (torch.arange(size // 8) * 1_000_003 + seed).view(torch.uint8)


def store(count, size, seed=0, **options):
    return [mtier.offload(pattern(size, seed + i), **options) for i in range(count)]


def whole(remotes, seed=0):
    return all(
        torch.equal(remote.prefetch(reuse=True), pattern(remote.size, seed + i))
        for i, remote in enumerate(remotes)
    )


def in_child(body):
    """Forks, and returns the pid of a child that exits with 0 if `body` returns true."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = 0 if body() else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def succeeds(pid):
    return os.waitpid(pid, 0)[1] == 0


def enter_namespaces(pid):
    """Those of its network and its mounts. It must come before any thread is started."""
    setns = ctypes.CDLL(None, use_errno=True).setns
    for kind in ("net", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())


def serve(pipe, environment):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    names = {**globals(), "KIB": KIB, "MIB": MIB, "until": until}
    while True:
        try:
            program = ast.parse(textwrap.dedent(pipe.recv()))
        except EOFError:
            return
        last = program.body.pop().value if isinstance(program.body[-1], ast.Expr) else None
        try:
            exec(compile(program, "<worker>", "exec"), names)
            pipe.send(
                (last and eval(compile(ast.Expression(last), "<worker>", "eval"), names), None)
            )
        except BaseException as error:
            pipe.send((None, error))
