"""A bare client for the three plain transports, for the traffic that loadgen does not make."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Coroutine, Iterable, Mapping
from typing import TypeVar

from harness.process import LOOPBACK, PATIENCE_SECONDS, BenchError

TRIES = 7
REPLY_SECONDS = 5
TRANSPORTS = ("zeromq", "tcp", "ws")

ZEROMQ_GREETING = b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL".ljust(64, b"\0")
ZEROMQ_READY = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03REQ"
WEBSOCKET_UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: c2FsdGdhdGUgYmVuY2hlcw==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
# Silence, and an opening that stops short on each transport.
HALF_OPENINGS = (b"", ZEROMQ_GREETING[:10], b"\x82\xa4head", WEBSOCKET_UPGRADE[:20])

Result = TypeVar("Result")


def pack(value: object) -> bytes:
    """msgpack for text, and for maps and numbers below 16."""
    if isinstance(value, Mapping):
        fields = (pack(key) + pack(field) for key, field in value.items())
        return bytes([0x80 + len(value)]) + b"".join(fields)
    if isinstance(value, int):
        return bytes([value])
    text = str(value).encode()
    return b"\xda" + len(text).to_bytes(2) + text


def sign_in_request(minion_id: str, public_key: str) -> bytes:
    load = {"cmd": "_auth", "id": minion_id, "nonce": os.urandom(16).hex(), "pub": public_key}
    return pack({"enc": "clear", "load": load, "version": 3})


MALFORMED_REQUEST = pack({"enc": "clear", "load": {"cmd": "_auth"}, "version": 3})


def run_bounded(work: Coroutine[None, None, Result], seconds: float = 0) -> Result:
    """Run `work`, which should take about `seconds`, and give up if it hangs."""
    try:
        return asyncio.run(asyncio.wait_for(work, seconds + PATIENCE_SECONDS))
    except TimeoutError:
        raise BenchError("saltgate stopped answering") from None


async def at_most(in_flight: int, jobs: Iterable[Coroutine[None, None, object]]) -> None:
    waiting = iter(jobs)

    async def work() -> None:
        for job in waiting:
            await job

    await asyncio.gather(*(work() for _ in range(in_flight)))


class Connection:
    """It reads replies only to find their end: the daemon's metrics say what they were."""

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = b""

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        # A reset keeps the port out of TIME_WAIT, so that long runs have enough of them.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    async def connect(self, port: int, source: str | None = None) -> None:
        if source:
            self._socket.bind((source, 0))
        await asyncio.get_running_loop().sock_connect(self._socket, (LOOPBACK, port))

    async def open(self, port: int, source: str | None = None) -> None:
        """Connect, and go through the transport's opening exchange."""
        await self.connect(port, source)
        if self.transport == "zeromq":
            await self.send(ZEROMQ_GREETING + ZEROMQ_READY)
            await self._read(len(ZEROMQ_GREETING))
            await self._skip_zeromq_frame()
        elif self.transport == "ws":
            await self.send(WEBSOCKET_UPGRADE)
            response = b""
            while not response.endswith(b"\r\n\r\n"):
                response += await self._read(max(1, len(self._unread)))

    def frame(self, request: bytes) -> bytes:
        if self.transport == "zeromq":
            return b"\x01\x00\x02" + len(request).to_bytes(8) + request
        if self.transport == "tcp":
            return b"\x82\xa4head\x80\xa4body" + request
        size = len(request)
        length = bytes([0x80 + size]) if size < 126 else b"\xfe" + size.to_bytes(2)
        # A mask of zeros leaves the payload as it is.
        return b"\x82" + length + bytes(4) + request

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def exchange(self, request: bytes) -> None:
        await self.send(self.frame(request))
        if self.transport == "zeromq":
            await self._skip_zeromq_frame()
            await self._skip_zeromq_frame()
        elif self.transport == "tcp":
            await self._skip_msgpack()
        else:
            _, size = await self._read(2)
            await self._read(size if size < 126 else int.from_bytes(await self._read(2)))

    async def hang_up(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)
        await self.closed_by_server()

    async def closed_by_server(self) -> None:
        try:
            while await asyncio.get_running_loop().sock_recv(self._socket, 4096):
                pass
        except ConnectionError:
            pass

    def is_closed(self) -> bool:
        try:
            return self._socket.recv(1, socket.MSG_PEEK) == b""
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    async def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            more = await asyncio.get_running_loop().sock_recv(self._socket, 8192)
            if not more:
                raise EOFError("saltgate closed a connection without a reply")
            self._unread += more
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    async def _skip_zeromq_frame(self) -> None:
        is_long = (await self._read(1))[0] & 2
        await self._read(int.from_bytes(await self._read(8 if is_long else 1)))

    async def _skip_msgpack(self) -> None:
        """The outside of a reply holds only small maps, text and bytes."""
        (marker,) = await self._read(1)
        length_bytes = {0xC4: 1, 0xC5: 2, 0xD9: 1, 0xDA: 2}.get(marker)
        if length_bytes:
            await self._read(int.from_bytes(await self._read(length_bytes)))
        elif 0xA0 <= marker <= 0xBF:
            await self._read(marker - 0xA0)
        elif 0x80 <= marker <= 0x8F:
            for _ in range(2 * (marker - 0x80)):
                await self._skip_msgpack()
        else:
            raise BenchError(f"unexpected msgpack marker {marker:#x} in a reply")


async def ask(port: int, transport: str, request: bytes, source: str | None = None) -> None:
    """One request, on a connection of its own. Like a minion, it tries again after silence."""
    for _ in range(TRIES):
        with Connection(transport) as connection, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REPLY_SECONDS):
                await connection.open(port, source)
                return await connection.exchange(request)
    raise BenchError(f"no reply to {TRIES} sends over {transport}")
