"""Signs in once over ZeroMQ, and prints the verdict or `nobody`. Run in a namespace.

python -m support.visitor ADDRESS PORT ID MASTER_PUB
"""

import socket
import sys
from pathlib import Path

import zmq

from support.client import Connection, SignIn
from support.keys import private_key


class Remote(Connection):
    def __init__(self, address: str, port: int) -> None:
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.linger = 0
        self.socket.connect(f"tcp://{address}:{port}")


def visit(address: str, port: str, minion_id: str, master_pub: str) -> str:
    try:
        socket.create_connection((address, int(port)), timeout=30).close()
    except ConnectionRefusedError:
        return "nobody"
    with Remote(address, int(port)) as connection:
        request = SignIn(Path(master_pub).read_text(), minion_id, private_key(minion_id))
        return str(request.send(connection))


if __name__ == "__main__":
    print(visit(*sys.argv[1:]))
