"""From 3007, a minion on TCP connects long before it speaks, and a master lets it."""

import contextlib
import socket

import msgpack
import pytest

from support.process import PATIENCE

PROXY_HEADER = b"PROXY TCP4 192.0.2.1 192.0.2.2 1000 4506\r\n"


@pytest.mark.parametrize("header", [b"", PROXY_HEADER], ids=["direct", "balanced"])
def test_silence_is_idle_but_half_a_message_is_slow(make_site, header):
    front = make_site("3008.7", "tcp").front
    balancers = '["127.0.0.1"]' if header else "[]"
    front.config.write_text(f"proxy_protocol_from = {balancers}\nlimits.stall_seconds = 2")
    front.start()
    message = msgpack.packb({"head": {"mid": 1}, "body": "junk"})
    with contextlib.ExitStack() as stack:
        silent, slow = (
            stack.enter_context(socket.create_connection((front.host, front.port), PATIENCE))
            for _ in range(2)
        )
        silent.sendall(header)
        slow.sendall(header + message[:5])

        assert slow.recv(1) == b""

        silent.sendall(message)
        assert b"bad load" in silent.recv(1024)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["3007.17", "3008.7"])
def test_a_minion_that_waits_for_its_pillar(make_site, release):
    site = make_site(release, "tcp")
    site.front.config.write_text("limits.stall_seconds = 2")
    (site.root / "pillar/top.sls").write_text("{% do salt['test.sleep'](5) %}base: {}")
    site.admit(site.start().minion())
    assert site.front.metric("closed_connections_total", cause="slow") == 0
