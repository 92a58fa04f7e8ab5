"""Sign-ins through a real HAProxy, which names each client with the PROXY protocol."""

import pytest

from support.client import SILENCE, Connection, SignIn
from support.keys import private_key
from support.packages import package_folder
from support.process import Daemon, free_port

# HAProxy's own address, which tells it from its clients on 127.0.0.1.
BALANCER = "127.0.0.9"

SETTINGS = """
global
    maxconn 100
    log stderr format raw daemon
listen salt
    mode tcp
    log global
    option log-health-checks
    timeout connect 60s
    timeout client 60s
    timeout server 60s
    bind 127.0.0.1:{port}
    server gate 127.0.0.1:{gate_port} source {source} check inter 1s {option}
"""

each_version = pytest.mark.parametrize("option", ["send-proxy", "send-proxy-v2"])


@pytest.fixture
def balance(owned, tmp_path, gate):
    """Start HAProxy before the gate, and give its port once a health check has passed."""

    def start(option):
        haproxy, port = owned(Daemon(tmp_path / "haproxy.log")), free_port()
        settings = tmp_path / "haproxy.cfg"
        settings.write_text(
            SETTINGS.format(port=port, gate_port=gate.port, source=BALANCER, option=option)
        )
        haproxy.spawn(package_folder("haproxy") / "haproxy", "-db", "-f", settings)
        haproxy.wait_for_log("Health check for server salt/gate succeeded")
        return port

    return start


def sign_in(gate, port, **options):
    with Connection(port) as connection:
        return SignIn(gate.public_pem(), "web1", private_key("web1")).send(connection, **options)


@each_version
def test_the_client_is_seen_and_health_checks_are_not(gate, balance, option):
    gate.start(auto_accept=True, proxy_protocol_from=[BALANCER], log={"level": "debug"})
    before = gate.log()
    assert sign_in(gate, balance(option)) == "accepted"
    gate.wait_for_log("sign-in")
    lines = gate.log().removeprefix(before).splitlines()
    assert all("web1" in line and BALANCER not in line for line in lines), lines
    assert "address=127.0.0.1" in lines[-1].split()


@each_version
def test_a_balancer_that_is_not_listed_is_refused(gate, balance, option):
    gate.start(auto_accept=True, proxy_protocol_from=["127.0.0.10/31"])
    assert sign_in(gate, balance(option), timeout=1) == SILENCE
    gate.wait_for_log("not in proxy_protocol_from")


def test_a_listed_balancer_that_sends_no_header_is_refused(gate, balance):
    gate.start(auto_accept=True, proxy_protocol_from=[BALANCER])
    assert sign_in(gate, balance(""), timeout=1) == SILENCE
    gate.wait_for_log("sent no header")
