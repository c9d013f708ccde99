"""A real agent for the tests, on a loopback port that nothing else has."""

import re
from pathlib import Path

from tests.harness import Daemon

TOKEN = "a token for the tests"
RAM = "name=ram,kind=host,size=64MiB,reserve=0"


def write_token(path, token=TOKEN):
    path.touch(0o600)
    path.write_text(token)
    return path


class Agent(Daemon):
    """An mtierd with --agent. After stop(), start() brings it back on the same port.

    `path` is its Unix socket, and `keys` go into the SPEC: Agent(path, grace="1s").
    """

    def __init__(
        self, path, banks=(RAM,), *, token=TOKEN, host="127.0.0.1", port=0, flags=(), **keys
    ):
        self.token = token
        self.token_file = write_token(Path(f"{path}.token"), f"{token}\n")
        self.encrypt = keys.pop("encrypt", True)
        self.host = host
        self.port = port
        options = {name: keys.pop(name) for name in ("env", "prefix") if name in keys}
        self._keys = {**self._common_keys(), **keys}
        super().__init__(path, banks, flags=[*flags, "--agent", "SPEC"], **options)

    def _common_keys(self):
        return {"token_file": self.token_file, **({} if self.encrypt else {"encrypt": False})}

    @property
    def address(self):
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def bank_spec(self, name="dpu", **keys):
        """The SPEC of a node's bank at this agent."""
        own = {"name": name, "kind": "dpu", "address": self.address, **self._common_keys()}
        return _spec({**own, **keys})

    def start(self):
        spec = _spec({"listen": self.address, **self._keys})
        self._command[self._command.index("--agent") + 1] = spec
        super().start()
        self.port = int(re.findall(r"agent listening on \S+:(\d+)", self.log())[-1])


def _spec(keys):
    return ",".join(f"{key}={value}" for key, value in keys.items())


def unread(agent, connection):
    """How many bytes an IPv4 connection has sent that the agent has not read."""
    ends = (f"{agent.port:04X}", f"{connection.socket.getsockname()[1]:04X}")
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    queues = {(row[1][-4:], row[2][-4:]): row[4].split(":") for row in rows}
    unsent, _ = queues.get(ends[::-1], ("0", "0"))
    _, waiting = queues.get(ends, ("0", "0"))
    return int(unsent, 16) + int(waiting, 16)
