"""A real minion with two example masters, which share nothing but a database and a master key."""

import shutil
import threading

import pytest
import zmq

from harness.postgres import postgres
from support.client import unpack
from support.example import ExampleMaster
from support.process import PATIENCE
from support.releases import each_release

REPLAYED = "it repeats an earlier request"


def exchange(node, request):
    with zmq.Context.instance().socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = PATIENCE * 1000, 0
        socket.connect(f"tcp://{node.host}:{node.port}")
        socket.send(request)
        return socket.recv()


class Splitter(threading.Thread):
    """A balancer at its worst: sign-ins go to one node, and all else to the other."""

    def __init__(self, signs_in, opens):
        super().__init__()
        self.nodes, self.requests = {b"clear": signs_in, b"aes": opens}, []
        self.socket, self.stopping = zmq.Context.instance().socket(zmq.ROUTER), threading.Event()
        self.host, self.port = "127.0.0.1", self.socket.bind_to_random_port("tcp://127.0.0.1")
        self.start()

    def run(self):
        while not self.stopping.is_set():
            if self.socket.poll(50):
                *route, request = self.socket.recv_multipart()
                kind = unpack(request)["enc"]
                reply = exchange(self.nodes[kind], request)
                if kind == b"aes":
                    self.requests.append(request)
                self.socket.send_multipart([*route, reply])

    def stop(self):
        self.stopping.set()
        self.join()
        self.socket.close(linger=0)


@pytest.fixture
def store():
    with postgres() as server:
        yield "--store", server.database().url


@each_release("3008.7")
def test_one_node_signs_a_minion_in_and_another_opens_its_requests(
    store, owned, make_minion, tmp_path_factory, release
):
    first = owned(ExampleMaster(tmp_path_factory.mktemp("first"), *store)).start()
    root = tmp_path_factory.mktemp("second")
    (root / "state").mkdir(mode=0o700)
    for name in ("master.pem", "master.pub"):
        shutil.copy(first.state / name, root / "state")
    second = owned(ExampleMaster(root, *store)).start()
    splitter = owned(Splitter(first, second))
    minion = make_minion(release, splitter, sign_pub_messages=True).start()
    minion.wait_for_log("Minion is ready to receive requests")
    first.wait_for_log(" subscribed")

    # The pillar came from the second node, and the job comes from the first.
    first.publish("match.pillar greeting:hello,?web1")
    assert minion.wait_until("a return", lambda: second.returns("match.pillar")) == {"web1": True}
    minion.stop()
    splitter.stop()
    assert "refused" not in first.log() + second.log()

    assert len(splitter.requests) >= 2
    for request in splitter.requests:
        assert unpack(exchange(first, request)) == b"bad load"
    first.wait_until("each refusal", lambda: first.log().count(REPLAYED) == len(splitter.requests))
    assert first.returns("match.pillar") == {}
