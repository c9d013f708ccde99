"""Two Soft RoCE devices on a switch: one for the node, and one for the agent.

Soft RoCE works only in the first network namespace, so both ends are in that one, and routing rules
send their packets through the switch rather than over loopback.
"""

import contextlib
import json
import subprocess
from pathlib import Path

from tests.harness import until

NODE, AGENT = 1, 2
# The most that a packet carries.
PACKET_BYTES = 4096
TRACING = Path("/sys/kernel/tracing")


def _run(line):
    return subprocess.check_output(line.split(), text=True)


def address(end):
    return f"192.0.2.{end}"


def only_device(end):
    """Without this each end has both devices, and UCX takes a short cut that cannot be cut."""
    return {"UCX_NET_DEVICES": f"rxe{end}:1"}


class Fabric:
    def __init__(self):
        _run("modprobe --all crc32_generic rdma_rxe ib_uverbs")
        _run("sysctl net.ipv4.conf.all.accept_local=1 net.ipv6.conf.default.disable_ipv6=1")
        _run("ip link add switch up type bridge")
        _run("ip rule add pref 100 lookup local")
        _run("ip rule del pref 0")
        _run("ip rule add pref 10 iif lo lookup 10")
        for end, other in ((NODE, AGENT), (AGENT, NODE)):
            peer = f"eth{end} mtu 9000 address 02:00:00:00:00:0{end}"
            _run(f"ip link add port{end} mtu 9000 master switch up type veth peer name {peer}")
            _run(f"ip address add {address(end)}/24 dev eth{end}")
            _run(f"ip link set eth{end} up")
            _run(f"ip neighbour add {address(other)} lladdr 02:00:00:00:00:0{other} dev eth{end}")
            _run(f"ip route add {address(other)} dev eth{end} src {address(end)} table 10")
            _run(f"rdma link add rxe{end} type rxe netdev eth{end}")
        _run(f"mount -t tracefs tracefs {TRACING}")
        (TRACING / "kprobe_events").write_text("p:registration ib_umem_get")
        (TRACING / "events/kprobes/enable").write_text("1")

    def packets(self):
        """Those of RDMA that have been sent so far."""
        return sum(
            link["sent_pkts"] for link in json.loads(_run("rdma --json statistic show link"))
        )

    def registrations(self):
        """How often memory has been registered so far, by any process."""
        return int((TRACING / "kprobe_profile").read_text().split()[1])

    def queue_pairs(self, pid):
        return sum(
            pair.get("pid") == pid for pair in json.loads(_run("rdma --json resource show qp"))
        )

    def await_packets(self, count):
        enough = self.packets() + count
        until(lambda: self.packets() >= enough, "RDMA packets")

    @contextlib.contextmanager
    def dropping(self, match):
        """Drops the packets that one of tc's u32 selectors matches, with no sign to either end."""
        for end in (NODE, AGENT):
            _run(f"tc qdisc add dev port{end} ingress")
            _run(f"tc filter add dev port{end} ingress protocol ip u32 match {match} action drop")
        try:
            yield
        finally:
            for end in (NODE, AGENT):
                _run(f"tc qdisc del dev port{end} ingress")


EVERYTHING = "u32 0 0"
RDMA = "ip dport 4791 0xffff"
# By the bit for 4,096 in their length, as when a switch has a smaller MTU than the hosts.
FULL_RDMA_PACKETS = f"{RDMA} match u16 0x1000 0x1000 at 2"
