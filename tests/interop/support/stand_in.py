"""A stand-in for a master, and a client that finds out whom it reached. Run in a namespace.

stand_in.py serve PORT
stand_in.py ask ADDRESS PORT    print who answers, and again for each line of input
stand_in.py hold ADDRESS PORT quick|slow    ask once, and say when the connection ends
"""

import contextlib
import socket
import socketserver
import sys
import time

# A TCP request with an empty body. saltgate answers it with `bad load`.
REQUEST = b"\x82\xa4head\x80\xa4body\x80"
# The stand-in never answers this one.
SLOW_REQUEST = b"pillar" * 100


class Master(socketserver.BaseRequestHandler):
    def handle(self):
        while request := self.request.recv(1000):
            if request != SLOW_REQUEST:
                # As a real master, it takes longer than one tick of the kernel's clock.
                time.sleep(0.02)
                self.request.sendall(b"master")


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    allow_reuse_address = True


def serve(port):
    with Server(("::", int(port)), Master) as server:
        print("listening", flush=True)
        server.serve_forever()


def ask(address, port):
    try:
        with socket.create_connection((address, int(port)), timeout=30) as connection:
            while True:
                connection.sendall(REQUEST)
                reply = connection.recv(100)
                print("saltgate" if b"bad load" in reply else reply.decode(), flush=True)
                if not sys.stdin.readline():
                    return
    except ConnectionError:
        print("nobody")


def hold(address: str, port: str, request: str) -> None:
    with socket.create_connection((address, int(port)), timeout=300) as connection:
        connection.sendall(SLOW_REQUEST if request == "slow" else REQUEST)
        if request == "quick":
            connection.recv(1000)
        print("connected", flush=True)
        with contextlib.suppress(ConnectionError):
            connection.recv(1000)
        print("ended", flush=True)


if __name__ == "__main__":
    {"serve": serve, "ask": ask, "hold": hold}[sys.argv[1]](*sys.argv[2:])
