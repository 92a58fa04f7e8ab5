"""A saltgate daemon on loopback, and what /proc and /metrics say about it."""

import contextlib
import http.client
import json
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.process import (
    LOOPBACK,
    PATIENCE_SECONDS,
    BenchError,
    Command,
    Server,
    running,
    wait_until,
)


def http_get(port: int, path: str) -> str:
    """Unlike urllib, this never goes through a proxy."""
    client = http.client.HTTPConnection(LOOPBACK, port, timeout=PATIENCE_SECONDS)
    with contextlib.closing(client):
        client.request("GET", path)
        return client.getresponse().read().decode()


@dataclass
class Daemon(Server):
    metrics_port: int

    def ask(self, command: str, **fields: object) -> dict[str, object]:
        """A command on the control socket of a daemon that has a state folder."""
        with socket.socket(socket.AF_UNIX) as control:
            control.settimeout(PATIENCE_SECONDS)
            control.connect(str(self.master_pub.with_name("control.sock")))
            control.sendall(
                f"{json.dumps({'version': 1, 'command': command, **fields})}\n".encode()
            )
            with control.makefile() as replies:
                return dict(json.loads(replies.readline()))

    def metrics(self) -> dict[str, float]:
        lines = http_get(self.metrics_port, "/metrics").splitlines()
        samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {series: float(value) for series, _, value in samples}

    def metric(self, name: str, **label: str) -> int:
        selector = "".join(f'{{{key}="{value}"}}' for key, value in label.items())
        return round(self.metrics()[f"saltgate_{name}{selector}"])

    def wait_for_connections(self, count: int) -> None:
        wait_until(f"{count} open connections", lambda: self.metric("connections") == count)

    def descriptors(self) -> int:
        try:
            return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))
        except PermissionError:
            # Only root may look into a process that cannot dump core. The scrape takes one.
            return round(self.metrics()["process_open_fds"]) - 1

    def resident_bytes(self) -> int:
        # This file walks the page tables. The figure in `status` can lag by many pages.
        try:
            return self._bytes_in("smaps_rollup", "Rss:")
        except PermissionError:
            return self._bytes_in("status", "VmRSS:")

    def peak_bytes(self) -> int:
        return self._bytes_in("status", "VmHWM:")

    def _bytes_in(self, file: str, field: str) -> int:
        _, found, rest = Path(f"/proc/{self.pid}/{file}").read_text().partition(f"\n{field}")
        if not found:
            raise BenchError("saltgate has stopped")
        return int(rest.split()[0]) * 1024


def saltgate(
    binaries: Path,
    state: Path,
    settings: Mapping[str, object] | None = None,
    descriptor_limit: int | None = None,
) -> contextlib.AbstractContextManager[Daemon]:
    """Serve `state`, with the defaults for all but `settings`, whose keys may be dotted."""
    flags = ["--state-dir", state]
    return serving(binaries, flags, state, state / "master.pub", settings, descriptor_limit)


@contextlib.contextmanager
def serving(
    binaries: Path,
    flags: Command,
    stem: Path,
    master_pub: Path,
    settings: Mapping[str, object] | None = None,
    descriptor_limit: int | None = None,
    tables: str = "",
) -> Iterator[Daemon]:
    """Run `saltgate serve` with `flags`. Its settings file and its log are named after `stem`."""
    # Always a file of our own, so that the machine's settings cannot take part.
    config, log = stem.with_suffix(".toml"), stem.with_suffix(".log")
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (settings or {}).items())
    config.write_text("".join(lines) + tables)
    command = [
        *(["prlimit", f"--nofile={descriptor_limit}"] if descriptor_limit else []),
        *(binaries / "saltgate", "serve", *flags, "--config", config),
        *("--listen", f"{LOOPBACK}:0", "--metrics-listen", f"{LOOPBACK}:0", "--log-format", "json"),
    ]

    def port_in_log(message: str) -> int:
        whole_lines = log.read_text().split("\n")[:-1]
        found = (json.loads(line) for line in whole_lines if f'"message":"{message}"' in line)
        return next((int(entry["address"].rpartition(":")[2]) for entry in found), 0)

    with running(command, log, lambda: port_in_log("listening")) as pid:
        port, metrics_port = port_in_log("listening"), port_in_log("serving metrics")
        yield Daemon(pid, port, master_pub, metrics_port)
