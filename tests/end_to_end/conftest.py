import multiprocessing
import os

import pytest

from tests.end_to_end import worker
from tests.harness import PATIENCE

# Importing PyTorch takes seconds, so it is done once, in a process that forks the workers.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "numpy"])


class Worker:
    """A real client process that runs Python text, keeping its variables from one to the next."""

    def __init__(self, environment):
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=worker.serve, args=(theirs, environment))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def send(self, code):
        self._pipe.send(code)

    def has_answered(self):
        return self._pipe.poll()

    def receive(self):
        """The value of the last expression sent. Raises what it raised."""
        assert self._pipe.poll(PATIENCE), "the worker does not answer"
        try:
            value, error = self._pipe.recv()
        except EOFError:
            raise EOFError(f"the worker ended with status {self.join()}") from None
        if error is not None:
            raise error
        return value

    def run(self, code):
        self.send(code)
        return self.receive()

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """Does not wait for it to die."""
        self._process.kill()

    def join(self):
        self._process.join(PATIENCE)
        return self._process.exitcode


@pytest.fixture
def start_worker(start_daemon):
    started = []

    def start(daemon, **environment):
        started.append(Worker({**os.environ, "MTIER_SOCKET": daemon.socket, **environment}))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.join()
