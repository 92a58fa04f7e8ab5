"""A master, its minions and its operator, with nothing but Python's standard library."""

import base64
import contextlib
import socket

import pytest
from plain import PATIENCE, Control, ControlError, Crypticle, Rsa, ZeroMq, pack, unpack

from support.process import REPOSITORY

FIXTURE = REPOSITORY / "tests/fixtures/state-1"
KEY = Rsa((FIXTURE / "web1.pem").read_text())
PUBLIC_KEY = (FIXTURE / "state/keys/65/accepted/web1").read_text()
NONCE = "0123456789abcdef" * 2


def exchange(gate, **envelope):
    with socket.create_connection((gate.host, gate.port), PATIENCE) as connection:
        link = ZeroMq(connection, b"REQ")
        link.send_routed(pack({"version": 3, **envelope}))
        return unpack(next(iter(link)))


def sign_in(gate, name):
    """The publish key and the session key, or else `ret`."""
    load = {"cmd": "_auth", "id": name, "nonce": NONCE, "pub": PUBLIC_KEY}
    reply = unpack(exchange(gate, enc="clear", load=load)["load"])
    if "ret" in reply:
        return reply["ret"]
    return tuple(KEY.decrypt(reply[field]).decode() for field in ("aes", "session"))


def send_return(gate, name, session, value):
    load = {"cmd": "_return", "id": name, "nonce": NONCE, "tok": KEY.token(), "return": value}
    return exchange(gate, enc="aes", id=name, load=Crypticle(session).seal(load))


@pytest.fixture
def connect(gate, master):
    with contextlib.ExitStack() as stack:
        path = gate.pki_dir / "control.sock"
        yield lambda: stack.enter_context(contextlib.closing(Control(path)))


def test_a_minion_is_admitted_served_and_shut_out(gate, master, connect):
    control, events = connect(), connect()
    assert events.ask("events", only=["rotation", "revocation"])["event"] == "subscribed"

    assert sign_in(gate, "web1") is True
    assert control.ask("list")["pending"] == ["web1"]
    with pytest.raises(ControlError, match="not_accepted"):
        control.ask("session_key", id="web1")
    (offered,) = control.ask("show", id="web1")["keys"]
    control.ask("accept", id="web1", fingerprint=offered["fingerprint"])
    control.ask("add", id="web2", public_key=PUBLIC_KEY)
    first, session = sign_in(gate, "web1")
    assert control.ask("publish_key")["key"] == first
    assert control.ask("session_key", id="web1")["key"] == session
    control.ask("check_token", id="web1", token=base64.b64encode(KEY.token()).decode())

    assert Crypticle(session).open(send_return(gate, "web1", session, "hello"), NONCE) is True
    assert master.requests() == [{"id": "web1", "cmd": "_return", "return": "hello"}]

    second = control.ask("rotate")["key"]
    assert events.next()["event"] == "rotation"
    assert sign_in(gate, "web1") == (second, session)

    control.ask("reject", id="web1")
    assert {"event": "revocation", "id": "web1"}.items() <= events.next().items()
    assert {"event": "rotation", "cause": "revocation"}.items() <= events.next().items()
    third, others = sign_in(gate, "web2")
    assert control.ask("publish_key")["key"] == third
    assert len({first, second, third}) == 3
    assert sign_in(gate, "web1") is False
    assert send_return(gate, "web1", session, "again") == "bad load"
    with pytest.raises(ControlError, match="not_accepted"):
        control.ask("session_key", id="web1")
    assert Crypticle(others).open(send_return(gate, "web2", others, "still"), NONCE) is True
    assert [request["return"] for request in master.requests()] == ["hello", "still"]

    gate.key("-d", "web2", "-y")
    assert {"event": "revocation", "id": "web2"}.items() <= events.next().items()
    assert events.next()["event"] == "rotation"
    assert not any(secret in gate.log() for secret in (first, second, third, session, others))
