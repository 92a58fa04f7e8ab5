"""`--upstream` with a real minion before it, and with real ZeroMQ behind it."""

import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import zmq
from plain import PATIENCE, ZeroMq, pack

from support.process import run
from support.releases import each_release, program
from support.streams import websocket_upgrade


@each_release("3008.7")
def test_a_real_minion_takes_pillar_and_a_job_from_the_small_master(
    gate, master, make_minion, release
):
    minion = make_minion(release, gate).start()
    gate.wait_for_log('id="web1"')
    gate.key("-a", "web1", "-y")
    pong = {"id": "web1", "cmd": "_return", "return": True}
    minion.wait_until("an answer to test.ping", lambda: pong in master.requests())
    assert master.requests()[0]["cmd"] == "_pillar"
    assert "Traceback" not in minion.log()


@pytest.mark.slow
def test_a_minion_on_tcp_takes_its_pillar_from_a_zeromq_master(gate, master, make_minion):
    # Without the small master's publish port, which speaks ZeroMQ only.
    gate.stop()
    gate.start(upstream=master.address, auto_accept=True)
    minion = make_minion("3008.7", gate, transport="tcp")
    assert "- for" in run(program("3008.7", "salt-call"), "-c", minion.root, "pillar.ls").stdout


@pytest.mark.slow
@pytest.mark.parametrize("release", ["3007.17", "3008.7"])
def test_so_does_a_minion_on_websocket(gate, master, make_minion, release):
    gate.stop()
    gate.start(upstream=master.address, auto_accept=True)
    minion = make_minion(release, gate, transport="ws")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, program(release, "salt-call"), "-c", minion.root, "pillar.ls")
        # It asks for nothing until a publish port has agreed to its upgrade.
        while not call.done():
            if gate.publish_port_dialled():
                with gate.publisher.accept()[0] as subscriber:
                    subscriber.settimeout(PATIENCE)
                    subscriber.sendall(websocket_upgrade(subscriber.recv(8192)))
            wait([call], timeout=0.05)
    assert "- for" in call.result().stdout


@pytest.mark.parametrize("kind", [zmq.REP, zmq.ROUTER], ids=["REP", "ROUTER"])
def test_a_zeromq_socket_can_be_the_upstream(gate, kind):
    with zmq.Context() as context, context.socket(kind) as upstream:
        upstream.rcvtimeo, upstream.linger = PATIENCE * 1000, 0
        gate.start(upstream=f"127.0.0.1:{upstream.bind_to_random_port('tcp://127.0.0.1')}")
        with socket.create_connection((gate.host, gate.port), PATIENCE) as connection:
            link = ZeroMq(connection, b"REQ")
            for number in range(3):
                ping = pack({"enc": "clear", "load": {"cmd": "ping", "number": number}})
                link.send_routed(ping)
                *route, request = upstream.recv_multipart()
                assert request == ping
                upstream.send_multipart([*route, pack(number)])
                assert next(iter(link)) == pack(number)
