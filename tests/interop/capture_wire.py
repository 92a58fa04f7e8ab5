"""Record what real minions send first, into tests/fixtures/wire.

Run it with the Python that `tests/interop/install tools` prints, after `tests/run --full`.
"""

import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.keys import private_key, public_pem
from support.minion import Minion
from support.process import PATIENCE, REPOSITORY
from support.releases import OLD_RELEASES, RELEASES
from support.streams import websocket_upgrade

ZMTP_OPENING = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")
ZMTP_OPENING += b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06ROUTER"


def read_until_quiet(peer):
    peer.settimeout(2)
    data = b""
    try:
        while len(data) < 65536 and (chunk := peer.recv(65536)):
            data += chunk
    except TimeoutError:
        pass
    return data


def first_request(listener, transport):
    # A starting minion first connects without a word, to see whether the port is open.
    for _ in range(5):
        with listener.accept()[0] as peer:
            peer.settimeout(PATIENCE)
            if not (data := peer.recv(65536)):
                continue
            if transport == "zeromq":
                peer.sendall(ZMTP_OPENING)
            elif transport == "ws":
                peer.sendall(websocket_upgrade(data))
            return data + read_until_quiet(peer)
    raise RuntimeError("the minion sent no request")


def capture(release, transport):
    with tempfile.TemporaryDirectory() as root, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        server = SimpleNamespace(host="127.0.0.1", port=listener.getsockname()[1])
        minion = Minion(Path(root), release, server, transport=transport)
        minion.cached_master_key.write_text(public_pem(private_key("master")))
        try:
            minion.start()
            return first_request(listener, transport)
        finally:
            minion.stop()


if __name__ == "__main__":
    for release in (*RELEASES, *OLD_RELEASES):
        for transport in ("zeromq", "tcp", "ws") if release >= "3007" else ("zeromq", "tcp"):
            path = REPOSITORY / f"tests/fixtures/wire/{transport}-{release}.bin"
            path.write_bytes(capture(release, transport))
