"""HAProxy on loopback, with the example settings in config/."""

import contextlib
import re
import resource
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.daemon import Daemon
from harness.process import LOOPBACK, REPOSITORY, BenchError, Server, free_port, output_of, running

# For HAProxy's listener, checks and threads.
SPARE_DESCRIPTORS = 500
MOST_CONNECTIONS = 100_000


@contextlib.contextmanager
def haproxy(nodes: Sequence[Daemon], stem: Path) -> Iterator[Server]:
    """Only the addresses and `maxconn` are changed. Its files are named after `stem`."""
    port, (limit, _) = free_port(), resource.getrlimit(resource.RLIMIT_NOFILE)
    changes = {
        r"maxconn \d+": f"maxconn {min((limit - SPARE_DESCRIPTORS) // 2, MOST_CONNECTIONS)}",
        r"bind \S+": f"bind {LOOPBACK}:{port}",
    }
    for number, node in enumerate(nodes, 1):
        address = f"{LOOPBACK}:{node.port} port {node.metrics_port}"
        changes[rf"server node{number} \S+ port \d+"] = f"server node{number} {address}"
    settings = (REPOSITORY / "config/haproxy.cfg").read_text()
    for old, new in changes.items():
        settings, found = re.subn(old, new, settings)
        if found != 1:
            raise BenchError(f"config/haproxy.cfg has no one line with {old}")
    if len(re.findall(r"(?m)^\s*server ", settings)) != len(nodes):
        raise BenchError("config/haproxy.cfg has more servers than there are nodes")
    stem.with_suffix(".cfg").write_text(settings)

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    folder = Path(output_of([REPOSITORY / "tests/bin/install-package", "haproxy"]).strip())
    command = [folder / "haproxy", "-db", "-f", stem.with_suffix(".cfg")]
    with running(command, stem.with_suffix(".log"), is_listening) as pid:
        yield Server(pid, port, nodes[0].master_pub)
