"""An operator at a master: gives it orders through `console.py`, and watches its event bus."""

import contextlib
import json
import select
import socket
import subprocess
from pathlib import Path

import msgpack

from support.process import PATIENCE, Daemon
from support.releases import program


class ConsoleError(AssertionError):
    """Salt's client raised an error."""


class Console(Daemon):
    def __init__(self, master):
        super().__init__(master.root / "console.log")
        # -I keeps this folder's modules from hiding the standard ones.
        python = [program(master.release, "python"), "-I"]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*python, Path(__file__).with_name("console.py"), master.root],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def ask(self, *request):
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        ready = select.select([self.process.stdout], [], [], PATIENCE)[0]
        line = self.process.stdout.readline() if ready else ""
        assert line, f"no answer to {request}\n{self.log()[-4000:]}"
        reply = json.loads(line)
        if "error" in reply:
            raise ConsoleError(f"{request} gave {reply['error']}")
        return reply["value"]

    def stop(self):
        process = self.process
        super().stop()
        if process is not None:
            process.stdout.close()
            process.stdin.close()


class Bus:
    """Every event since the first call of `listen`, through the master's restarts."""

    def __init__(self, sock_dir):
        self.path = sock_dir / "master_event_pub.ipc"
        self.socket = None
        self.unread = b""
        self.seen = []

    def listen(self):
        """Take in what has arrived, and say whether the bus is there."""
        try:
            if self.socket is None:
                self.socket = socket.socket(socket.AF_UNIX)
                self.socket.setblocking(False)
                self.socket.connect(str(self.path))
            with contextlib.suppress(BlockingIOError):
                while data := self.socket.recv(1 << 20):
                    self.unread += data
                    self.take_frames()
                raise ConnectionResetError
        except OSError:
            self.close()
        return self.socket is not None

    def take_frames(self):
        while self.unread:
            # Some releases put a length before each map.
            start = 4 if self.unread[0] == 0 else 0
            frames = msgpack.Unpacker(raw=True)
            frames.feed(self.unread[start:])
            if (frame := next(frames, None)) is None:
                return
            self.unread = self.unread[start + frames.tell() :]
            tag, _, data = frame[b"body"].partition(b"\n\n")
            options = {"unicode_errors": "replace", "strict_map_key": False}
            self.seen.append((tag.decode(), msgpack.unpackb(data, **options)))

    def events(self, tag, **fields):
        self.listen()
        return [
            data
            for seen, data in self.seen
            if seen == tag and all(data.get(name) == value for name, value in fields.items())
        ]

    def close(self):
        if self.socket is not None:
            self.socket.close()
        self.socket, self.unread = None, b""
