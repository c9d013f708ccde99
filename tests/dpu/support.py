"""A client of a node's dpu banks, and a relay to put between a node and its agent."""

import contextlib
import os
import select
import signal
import socket
import threading
from pathlib import Path

from tests.agent import speaker
from tests.daemon.wire import MEMFD, SCRATCH, Client
from tests.harness import until

TICKET = 6
TCP, UCX = 1, 2
PAGE = 4096
HOST = "name=near,kind=host,size=8MiB,reserve=0"


def ticket_of(segment):
    assert segment.handle_type == TICKET
    return speaker.kind("Ticket").FromString(segment.handle)


def connect_with(agent, ticket, role):
    connection = speaker.Connection(agent)
    connection.greet(ticket.holder_key, role, holder_id=ticket.holder_id)
    return contextlib.closing(connection)


def write(agent, ticket, data):
    with connect_with(agent, ticket, speaker.DATA) as data_conn:
        data_conn.write(ticket.lease_id, data.ljust(PAGE, b"\0"))


def read(agent, ticket):
    with connect_with(agent, ticket, speaker.DATA) as data_conn:
        return data_conn.read(ticket.lease_id, (0, PAGE)).rstrip(b"\0")


@contextlib.contextmanager
def stopped(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    until(
        lambda: all(
            "\nState:\tT" in (task / "status").read_text()
            for task in Path(f"/proc/{daemon.pid}/task").iterdir()
        ),
        "the process to stop",
    )
    try:
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


class FarClient(Client):
    """It also accepts tickets."""

    def ask(self, lease_id, size, **fields):
        fields.setdefault("accepted_handles", [MEMFD, TICKET])
        return super().ask(lease_id, size, **fields)

    def attach(self, lease_id, name, **fields):
        fields.setdefault("accepted_handles", [MEMFD, TICKET])
        return super().attach(lease_id, name, **fields)

    def ticket(self, lease_id, size, **fields):
        return ticket_of(self.lease(lease_id, size, **fields))

    def push(self, agent, name, data=b"data", size=PAGE, bank_id=0, **fields):
        """Makes a share at the agent, and returns its description."""
        write(agent, self.ticket(SCRATCH, size, bank_id=bank_id), data)
        return self.call("Publish", lease_id=SCRATCH, name=name.encode(), **fields).share

    def pull(self, agent, lease_id, name):
        """Attaches a share at the agent, keeps the hold, and returns the first bytes."""
        return read(agent, ticket_of(self.attach(lease_id, name).segment))

    def await_state(self, state, bank=0):
        until(lambda: self.bank(bank).state == state, f"the bank to be {state}")


class Relay:
    """Passes connections on to an agent. `tamper(data, to_agent)` returns what is to go on."""

    def __init__(self, agent):
        self.tamper = lambda data, to_agent: data
        self.passed = 0
        self.node_endings = []  # "reset" or "close", for each connection that the node ended
        self._marker = self._held = None
        self._agent = agent
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._bell, self._rope = socket.socketpair()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        peers = {}
        while True:
            ready = select.select([self._bell, self._listener, *peers], [], [])[0][0]
            if ready is self._bell:
                break
            if ready is self._listener:
                near = ready.accept()[0]
                remote = socket.create_connection((self._agent.host, self._agent.port))
                peers.update({near: (remote, True), remote: (near, False)})
            elif not self._pass_on(ready, *peers[ready]):
                other = peers.pop(ready)[0]
                del peers[other]
                ready.close()
                other.close()
        for each in (*peers, self._listener, self._bell):
            each.close()

    def _pass_on(self, source, sink, to_agent):
        try:
            data, ending = source.recv(1 << 16), "close"
        except ConnectionError:
            data, ending = b"", "reset"
        if not data:
            self.node_endings += [ending] * to_agent
            return False
        self.passed += 1
        if to_agent and self._marker and self._marker in data:
            self._marker, self._held = None, (sink, data)
            return True
        with contextlib.suppress(ConnectionError):
            sink.sendall(self.tamper(data, to_agent))
            return True
        return False

    def hold(self, marker, start):
        """Holds up the first request with `marker` that `start()` causes. Returns what that
        returned, and a function that lets the request go on."""
        self._marker, self._held = marker, None
        started = start()
        sink, data = until(lambda: self._held, "the request")
        return started, lambda: sink.sendall(data)

    def close(self):
        self._rope.close()
        self._thread.join()
