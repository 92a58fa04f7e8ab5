"""A stand-in for a master, and a client that finds out whom it reached. Run in a namespace.

stand_in.py serve PORT
stand_in.py ask ADDRESS PORT    print who answers, and again for each line of input
"""

import socket
import socketserver
import sys

# A TCP request with an empty body. saltgate answers it with `bad load`.
REQUEST = b"\x82\xa4head\x80\xa4body\x80"


class Master(socketserver.BaseRequestHandler):
    def handle(self):
        while self.request.recv(100):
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


if __name__ == "__main__":
    {"serve": serve, "ask": ask}[sys.argv[1]](*sys.argv[2:])
