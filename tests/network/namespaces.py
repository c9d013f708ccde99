"""Machines made of network namespaces, on a bridge that has a namespace of its own.

No namespace has a name. Each is held by a process that ends with the test's, however that ends.
"""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import PATIENCE, until

MTU = 9000
SYN_SENT = "02"


class Namespace:
    def __init__(self, stack):
        # UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
        script = "mount -t sysfs sysfs /sys && echo && exec cat"
        holder = _start(stack, "unshare", "--net", "--mount", "sh", "-c", script)
        self.pid = holder.pid
        self.prefix = ("nsenter", f"--target={self.pid}", "--net", "--mount")

    def run(self, tool, *lines):
        """Gives ip or tc its commands."""
        text = "".join(f"{line}\n" for line in lines)
        command = [*self.prefix, tool, "-batch", "-"]
        subprocess.run(command, input=text, text=True, timeout=PATIENCE, check=True)

    def table(self, name):
        return [row.split() for row in Path(f"/proc/{self.pid}/net/{name}").read_text().split("\n")]


def _start(stack, *command):
    """A process that prints a line when it is ready, and runs until its input ends."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    stack.callback(process.kill)
    if not process.stdout.readline():
        pytest.skip(f"the network cannot be made here: {process.stderr.read().strip()}")
    return process


class Host(Namespace):
    """Its eth0 leads to a port of the switch."""

    def __init__(self, stack, switch, number):
        super().__init__(stack)
        self._stack = stack
        self._switch = switch
        self._port = f"port{number}"
        self.address = f"192.0.2.{number}"
        self.mac = f"02:00:00:00:00:{number:02x}"
        peer = f"eth0 address {self.mac} mtu {MTU} netns {self.pid}"
        switch.run(
            "ip",
            f"link add {self._port} mtu {MTU} type veth peer name {peer}",
            f"link set {self._port} master near up",
        )
        self.run("ip", f"addr add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up")

    def cut(self):
        """Drops its packets both ways, with no sign to either side."""
        self._switch.run("ip", f"link set {self._port} nomaster")

    def heal(self):
        self._switch.run("ip", f"link set {self._port} master near")

    def delay(self, seconds):
        """Each way. For one host only."""
        program = Path(__file__).with_name("delay_line.py")
        _start(self._stack, *self._switch.prefix, sys.executable, "-S", program, str(seconds))
        self._switch.run(
            "ip",
            "link add far up type bridge",
            f"link set tap0 mtu {MTU} master near up",
            f"link set tap1 mtu {MTU} master far up",
            f"link set {self._port} master far",
        )

    @contextlib.contextmanager
    def crawling(self):
        """Lets about a megabyte a second through, so that a transfer can be caught midway."""
        ends = ((self, "eth0"), (self._switch, self._port))
        for side, device in ends:
            side.run("tc", f"qdisc add dev {device} root tbf rate 8mbit burst 128k limit 256k")
        yield
        for side, device in ends:
            side.run("tc", f"qdisc del dev {device} root")

    def traffic(self):
        """The bytes that it has sent and received, those lost to a cut included."""
        row = next(row for row in self.table("dev") if row[:1] == ["eth0:"])
        return int(row[1]) + int(row[9])

    @contextlib.contextmanager
    def then_await_traffic(self, size):
        before = self.traffic()
        yield
        until(lambda: self.traffic() >= before + size, "traffic")

    def is_dialling(self):
        return any(row[3:4] == [SYN_SENT] for row in self.table("tcp"))


def make_hosts(stack, count):
    """They end with `stack`. Skips the test where namespaces cannot be made."""
    for tool in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(tool):
            pytest.skip(f"the network cannot be made here: {tool} is not installed")
    switch = Namespace(stack)
    try:
        switch.run("ip", "link add near up type bridge", "link add trial type veth")
    except subprocess.CalledProcessError:
        pytest.skip("the network cannot be made here: the kernel refuses a bridge or a veth pair")
    hosts = [Host(stack, switch, number + 1) for number in range(count)]
    for host in hosts:
        # Or an unanswered ARP request would tell it of a cut.
        others = (other for other in hosts if other is not host)
        host.run("ip", *(f"neigh add {o.address} lladdr {o.mac} dev eth0" for o in others))
    return hosts
