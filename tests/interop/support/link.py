"""The network between a host and a server on loopback, in a test's hands."""

import contextlib
import socket
import threading


class Link:
    def __init__(self, port):
        self.target = ("127.0.0.1", port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        # While this is clear, nothing gets through, not even a close.
        self.whole = threading.Event()
        self.whole.set()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.serve, args=[client], daemon=True).start()

    def serve(self, client):
        self.whole.wait()
        with client, contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            back = threading.Thread(target=self.relay, args=[server, client], daemon=True)
            back.start()
            self.relay(client, server)
            back.join()

    def relay(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self.whole.wait():
                sink.sendall(data)
        self.whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self.whole.set()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
