"""Speaks agent.proto on a plain socket, with nothing of libmtier or of a node's daemon."""

import contextlib
import functools
import hmac
import os
import secrets
import socket
import struct
import subprocess

import grpc
import pytest
import xxhash
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.agent import tls
from tests.harness import PATIENCE, ROOT

Code = grpc.StatusCode
DAEMON, CONTROL, DATA = 1, 2, 3
PAGE = 4096
VERSION = 2
_PREFIX = struct.Struct("<4sIIQ")


@functools.cache
def _messages():
    command = ["protoc", "-I", ROOT / "proto", "--include_imports", "-o/dev/stdout"]
    compiled = subprocess.run([*command, "mtier/v1/agent.proto"], capture_output=True, check=True)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled.stdout).file:
        pool.Add(file)
    return pool


@functools.cache
def kind(name):
    return message_factory.GetMessageClass(_messages().FindMessageTypeByName(f"mtier.v1.{name}"))


def prefix(length, hashed=0):
    return _PREFIX.pack(b"mtr1", length, length ^ 0xFFFFFFFF, hashed)


def frame(name, /, **fields):
    body = kind(name)(**fields).SerializeToString()
    return prefix(len(body), xxhash.xxh3_64_intdigest(body)) + body


def key_name(holder_id):
    return b"holder " + holder_id.hex().encode() if holder_id else b"daemon"


def checksums(data):
    pages = (data[at : at + PAGE] for at in range(0, len(data), PAGE))
    return b"".join(struct.pack("<I", xxhash.xxh3_64_intdigest(p) & 0xFFFFFFFF) for p in pages)


def digest(data):
    return xxhash.xxh3_64_intdigest(checksums(data))


def data_request(lease, ranges, **fields):
    ranges = [{"offset": offset, "length": length} for offset, length in ranges]
    return {"lease_id": lease, "ranges": ranges, **fields}


class RefusedError(Exception):
    """Its arguments are the code and the message."""


@contextlib.contextmanager
def refused(code, *words):
    with pytest.raises(RefusedError) as caught:
        yield
    number, message = caught.value.args
    assert number == code.value[0], message
    for word in words:
        assert word in message


class Connection:
    """Has read the challenge, and said nothing."""

    def __init__(self, agent, source=None):
        self.socket = socket.create_connection(
            (agent.host, agent.port), PATIENCE, source and (source, 0)
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.tls = None
        self._in_clear = not agent.encrypt
        self._decrypted = bytearray()
        assert self.receive("Challenge").protocol_version == VERSION

    def sendall(self, *parts):
        self.socket.sendall(b"".join(map(self.tls.encrypt, parts) if self.tls else parts))

    def _take_raw(self, count):
        data = bytearray(count)
        left = memoryview(data)
        while left:
            if not (got := self.socket.recv_into(left)):
                raise ConnectionResetError("the agent hung up")
            left = left[got:]
        return bytes(data)

    def take(self, count):
        if not self.tls:
            return self._take_raw(count)
        while len(self._decrypted) < count:
            header = self._take_raw(5)
            self._decrypted += self.tls.decrypt(header + self._take_raw(int.from_bytes(header[3:])))
        data = bytes(self._decrypted[:count])
        del self._decrypted[:count]
        return data

    def receive(self, name):
        start = self.take(_PREFIX.size)
        body = self.take(_PREFIX.unpack(start)[1])
        assert start == prefix(len(body), xxhash.xxh3_64_intdigest(body))
        return kind(name).FromString(body)

    def reply(self, name="AgentReply"):
        reply = self.receive(name)
        if reply.HasField("refusal"):
            raise RefusedError(reply.refusal.code, reply.refusal.message)
        return reply

    def prove(self, key, name, send=None):
        """Makes the handshake, and keeps the frames that it sent as `flights`."""
        session, records, self.flights = tls.Session(name, key), b"", []
        for _ in range(2):
            self.flights.append(frame("Handshake", records=session.handshake(records)))
            # An agent that turns this connection away may have closed it already.
            with contextlib.suppress(ConnectionError):
                (send or self.sendall)(self.flights[-1])
            records = self.reply("Handshake").records
        assert session.terms() == (b"TLSv1.3", True, "X25519")
        self.tls = session
        return self

    def hello(self, role, **fields):
        fields = {"protocol_version": VERSION, "in_clear": self._in_clear, **fields}
        self.sendall(frame("AgentHello", role=role, **fields))
        self.welcome = self.reply().welcome
        if fields["in_clear"]:
            self.tls = None
        return self

    def greet(self, key, role, **fields):
        return self.prove(key, key_name(fields.get("holder_id"))).hello(role, **fields)

    def send(self, payload=b"", **request):
        self.sendall(frame("AgentRequest", **request), payload)

    def call(self, payload=b"", **request):
        self.send(payload, **request)
        return self.reply()

    def write(self, lease, data, at=0, ranges=None, **fields):
        fields.setdefault("digest", digest(data))
        return self.call(data, write=data_request(lease, ranges or [(at, len(data))], **fields))

    def stall(self, lease, data, sent=PAGE):
        """Begins a write, and falls silent."""
        self.send(data[:sent], write=data_request(lease, [(0, len(data))], digest=digest(data)))

    def read(self, lease, *ranges, **fields):
        self.call(read=data_request(lease, ranges, **fields))
        return self.take(sum(length for _, length in ranges))

    def await_end(self):
        """Returns what came before it."""
        data = b""
        with contextlib.suppress(ConnectionResetError):
            while more := self.socket.recv(1 << 16):
                data += more
        return data

    def close(self):
        self.socket.close()


class Node:
    """Stands for a node's daemon, and closes every connection made through it."""

    def __init__(self, agent):
        self.agent = agent
        self._connections = []
        self.reconnect()

    def open(self, source=None):
        self._connections.append(Connection(self.agent, source))
        return self._connections[-1]

    def reconnect(self):
        self.daemon = self.open().greet(self.agent.token.encode(), DAEMON)

    def holder(self, **identity):
        return Holder(self, **identity)

    def chain(self, name=""):
        return self.daemon.call(find_bank={"bank": name}).find_bank.banks

    def leased(self, name=""):
        return self.chain(name)[0].leased_bytes

    def shares(self, uid=1000):
        listing = self.daemon.call(holder={"uid": uid}, list_shares={}).list_shares
        return {share.name: share for share in listing.shares}

    def unpublish(self, name, uid=1000):
        self.daemon.call(holder={"uid": uid}, unpublish={"name": name.encode()})

    def close(self):
        for connection in self._connections:
            connection.close()


class Holder:
    """A client of that node."""

    def __init__(self, node, uid=1000, **identity):
        self.node = node
        self.id = os.urandom(16)
        self.key = hmac.digest(node.agent.token.encode(), key_name(self.id), "sha256")
        self.identity = {"id": self.id, "uid": uid, **identity}

    def ask(self, **request):
        return self.node.daemon.call(holder=self.identity, **request)

    def lease(self, size, lease=None, **fields):
        """Returns the lease's id, and keeps the reply as `grant`."""
        lease = lease or new_id()
        self.grant = self.ask(lease={"lease_id": lease, "least_bytes": size, **fields}).lease
        return lease

    def publish(self, lease, name, **fields):
        return self.ask(publish={"lease_id": lease, "name": name.encode(), **fields}).publish.share

    def share(self, name, data, **fields):
        lease = self.lease(len(data))
        self.data_connection().write(lease, data)
        return self.publish(lease, name, **fields)

    def attach(self, name, hold=None):
        """Returns the hold's id, and keeps the reply as `attached`."""
        hold = hold or new_id()
        self.attached = self.ask(attach={"lease_id": hold, "name": name.encode()}).attach
        return hold

    def release(self, *leases):
        self.ask(release={"lease_ids": leases})

    def control_connection(self, **fields):
        return self.node.open().greet(self.key, CONTROL, holder_id=self.id, **fields)

    def data_connection(self, **fields):
        return self.node.open().greet(self.key, DATA, holder_id=self.id, **fields)


def new_id():
    return secrets.randbits(63) + 1
