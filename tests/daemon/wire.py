"""A client of mtierd made of stock grpcio and a raw side socket, with nothing of libmtier."""

import contextlib
import mmap
import os
import socket
import subprocess
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.harness import MTIERD, PATIENCE, until

Code = grpc.StatusCode
MEMFD, CUDA_FD, CUDA_FABRIC, CUDA_IPC = 1, 2, 3, 4

SCRATCH = 1 << 40

_classes = {}


def message(name, /, **fields):
    """Builds a message of mtier.v1, once some Wire has asked a daemon what they are."""
    return _classes[name](**fields)


def _reflect(channel):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    for file in ("types", "service", "side"):
        for name, kind in pool.FindFileByName(
            f"mtier/v1/{file}.proto"
        ).message_types_by_name.items():
            _classes[name] = message_factory.GetMessageClass(kind)


def _encode(name):
    return name.encode() if isinstance(name, str) else name


def _number(code):
    return code.value[0]


@contextlib.contextmanager
def refused(code, *words):
    """Expects a call to fail with `code` and a message that has each of `words`."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()


class Wire:
    """The gRPC socket, with no token."""

    def __init__(self, path):
        # Otherwise channels to one path share a connection.
        self.channel = grpc.insecure_channel(
            f"unix:{path}",
            options=[
                ("grpc.use_local_subchannel_pool", 1),
                ("grpc.max_receive_message_length", -1),
            ],
        )
        self.token = None
        if not _classes:
            _reflect(self.channel)

    def start(self, method, **fields):
        """Returns the call's future."""
        return self.channel.unary_unary(
            f"/mtier.v1.Tier/{method}",
            response_deserializer=_classes[f"{method}Response"].FromString,
        ).future(
            message(f"{method}Request", **fields).SerializeToString(),
            metadata=[("mtier-token", self.token)] if self.token else [],
            timeout=PATIENCE,
        )

    def call(self, method, **fields):
        return self.start(method, **fields).result()

    def bank(self, number=0):
        return self.call("ListBanks").banks[number]

    def await_leased(self, size, bank=0):
        until(lambda: self.bank(bank).leased_bytes == size, f"{size} bytes to be leased")

    def close(self):
        self.channel.close()


class Side:
    """The side socket, before any hello."""

    def __init__(self, path=None, connected=None):
        self.socket = connected or socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        if not connected:
            self.socket.connect(f"{path}.fd")

    def send(self, **body):
        self.socket.send(message("ClientPacket", **body).SerializeToString())

    def hello(self, protocol_version=1, **fields):
        # A daemon that turns this connection away may have closed it already.
        with contextlib.suppress(ConnectionError):
            self.send(hello={"protocol_version": protocol_version, **fields})

    def receive(self):
        """Returns the next packet, or None at the end, and its descriptors."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 4)
        except ConnectionResetError:  # comes once, ahead of the daemon's last packets
            return self.receive()
        return (_classes["DaemonPacket"].FromString(data) if data else None), descriptors

    def expect(self, body):
        packet, _ = self.receive()
        assert packet is not None, "the daemon hung up"
        assert packet.WhichOneof("body") == body, packet
        return getattr(packet, body)

    def expect_refusal(self, code, *words):
        refusal = self.expect("refusal")
        assert refusal.code == _number(code), refusal
        for word in words:
            assert word in refusal.message

    def close(self):
        self.socket.close()


class Client(Wire):
    """Both sockets. It reads notices, and answers them, only when a test says so."""

    def __init__(self, path, side=None, **hello):
        super().__init__(path)
        self.side = side or Side(path)
        self.side.hello(**hello)
        self.welcome = self.side.expect("welcome")
        self.token = self.welcome.token

    def ask(self, lease_id, size, **fields):
        """Starts a lease, and returns its future."""
        fields.setdefault("accepted_handles", [MEMFD, CUDA_FD, CUDA_FABRIC, CUDA_IPC])
        return self.start("Lease", lease_id=lease_id, least_bytes=size, **fields)

    def descriptor(self, lease_id, mode="r+b"):
        """Returns the lease's descriptor as a file, passing over notices."""
        while (received := self.side.receive())[0].HasField("notice"):
            pass
        packet, (descriptor,) = received
        assert packet.lease_descriptor.lease_id == lease_id
        return open(descriptor, mode, buffering=0)

    def lease(self, lease_id, size, **fields):
        """Returns the reply, and closes the descriptor if there is one."""
        reply = self.ask(lease_id, size, **fields).result()
        if reply.handle_type in (MEMFD, CUDA_FD):
            self.descriptor(lease_id).close()
        return reply

    def map(self, lease_id, size, **fields):
        reply = self.ask(lease_id, size, **fields).result()
        with self.descriptor(lease_id) as file:
            return mmap.mmap(file.fileno(), reply.size_bytes)

    def fill(self, lease_id, data, size=None, **fields):
        """Leases a host segment, writes `data` at its start and unmaps it."""
        with self.map(lease_id, size or len(data), **fields) as segment:
            segment[: len(data)] = data

    def publish(self, name, data=b"data", size=None, bank_id=0, **fields):
        """Makes a host share through the lease id SCRATCH, and returns its description."""
        self.fill(SCRATCH, data, size, bank_id=bank_id)
        return self.call("Publish", lease_id=SCRATCH, name=_encode(name), **fields).share

    def attach(self, lease_id, name, **fields):
        """Returns the reply, and leaves the descriptor to be fetched."""
        fields.setdefault("accepted_handles", [MEMFD, CUDA_FD, CUDA_FABRIC, CUDA_IPC])
        return self.call("Attach", lease_id=lease_id, name=_encode(name), **fields)

    def read(self, lease_id, name, count=4):
        """Attaches a host share, keeps the hold, and returns the first bytes."""
        self.attach(lease_id, name)
        with self.descriptor(lease_id, "rb") as file:
            return file.read(count)

    def unpublish(self, name):
        self.call("Unpublish", name=_encode(name))

    def shares(self, name=None):
        """Returns the listing by name."""
        listing = self.call("ListShares", name=None if name is None else _encode(name))
        return {share.name: share for share in listing.shares}

    def release(self, *lease_ids):
        self.call("Release", lease_ids=lease_ids)

    def answer(self, **report):
        """Answers the next notice, and returns it."""
        notice = self.side.expect("notice")
        self.side.send(report={"sequence": notice.sequence, **report})
        return notice

    def close(self):
        self.side.close()
        super().close()


def run_mtierd(*flags, env=None, prefix=()):
    """Runs an mtierd that is expected to exit by itself."""
    config = () if "--config" in flags else ("--config", os.devnull)
    return subprocess.run(
        [*prefix, MTIERD, *config, *flags],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def assert_fails(result, *words):
    assert result.returncode == 1, result
    for word in words:
        assert word in result.stderr


def open_descriptors(daemon):
    return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))


def thread_statuses(daemon):
    """The fields of each thread's status file."""
    statuses = []
    for task in Path(f"/proc/{daemon.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = (task / "status").read_text().splitlines()
            statuses.append(dict(line.split(":\t", 1) for line in lines if ":\t" in line))
    return statuses
