"""The test client's connection on TCP and WebSocket, since a front speaks only its master's."""

import base64
import contextlib
import hashlib
import re
import socket

import msgpack

from support.client import Connection, unpack
from support.process import PATIENCE

UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: c2FsdGdhdGUgaW50ZXJvcA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


class Stream(contextlib.ExitStack):
    def __init__(self, port):
        super().__init__()
        self.socket = self.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
        self.reader = self.enter_context(self.socket.makefile("rb"))

    def exchange(self, message, timeout=PATIENCE):
        self.socket.settimeout(timeout)
        self.send(message)
        return self.receive()


class Tcp(Stream):
    def send(self, message):
        frame = {"head": {"mid": "1"}, "body": message}
        self.socket.sendall(msgpack.packb(frame, use_bin_type=False))

    def receive(self):
        frame = next(msgpack.Unpacker(self.reader.raw, raw=True))
        return unpack(msgpack.packb(frame[b"body"]))


class WebSocket(Stream):
    def __init__(self, port):
        super().__init__(port)
        self.socket.sendall(UPGRADE)
        assert b" 101 " in self.reader.readline()
        while self.reader.readline().strip():
            pass

    def send(self, message):
        payload = msgpack.packb(message, use_bin_type=False)
        # A sign-in needs the two-byte length, and a mask of zeros changes nothing.
        self.socket.sendall(b"\x82\xfe" + len(payload).to_bytes(2) + bytes(4) + payload)

    def receive(self):
        kind, length = self.reader.read(2)
        assert kind == 0x82
        if length == 126:
            length = int.from_bytes(self.reader.read(2))
        return unpack(self.reader.read(length))


def connect(transport, port):
    return {"zeromq": Connection, "tcp": Tcp, "ws": WebSocket}[transport](port)


def websocket_upgrade(request):
    """What a server answers to agree."""
    key = re.search(rb"(?i)sec-websocket-key: (\S+)", request)[1]
    proof = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
    return (
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: " + proof + b"\r\n\r\n"
    )
