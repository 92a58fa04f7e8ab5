"""A plugin for Salt's pytest: it records results, and can put saltgate in front of each master."""

import itertools
import json
import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

import pytest

OUTPUT = Path(os.environ["SUITE_OUTPUT"])
BINARY = os.environ.get("SUITE_SALTGATE")
PATIENCE = 30
ENGINE_PATIENCE = 5
ANSWERS = ("accepted", "pending", "rejected", "denied")

# Below the range from which the kernel gives Salt's tests their ports.
ports = itertools.count(12000)
fronts: list["Front"] = []


def record(**fields: object) -> None:
    """Write at once, so that a run which is cut short keeps what it has."""
    with (OUTPUT / "records.jsonl").open("a") as records:
        records.write(json.dumps(fields) + "\n")


class Front:
    """saltgate on the address and port where the tests expect this master."""

    def __init__(self, binary: str, master: Any) -> None:
        self.binary, self.master = binary, master
        self.master_port, self.metrics_port = next(ports), next(ports)
        self.log = OUTPUT / f"saltgate-{master.id}.log"
        self.process: subprocess.Popen[bytes] | None = None

    def spawn(self, *words: str) -> subprocess.Popen[bytes]:
        # An empty settings file keeps this host's own out of the test.
        settings = OUTPUT / "saltgate.toml"
        settings.touch()
        flags = ("--salt-config", str(self.master.config_dir), "--config", str(settings))
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [self.binary, *words, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def metric(self, name: str) -> int | None:
        address = f"http://127.0.0.1:{self.metrics_port}/metrics"
        try:
            with urllib.request.urlopen(address, timeout=PATIENCE) as reply:
                text = reply.read().decode()
        except OSError:
            return None
        found = re.search(rf"^saltgate_{re.escape(name)} (\d+)$", text, re.MULTILINE)
        return int(found[1]) if found else None

    def sign_ins(self, *outcomes: str) -> int:
        return sum(self.metric(f'sign_ins_total{{outcome="{one}"}}') or 0 for one in outcomes)

    def fault(self, what: str) -> None:
        # Salt's test library swallows the exceptions of callbacks.
        record(fault=f"{what}: see {self.log.name}")

    def start(self) -> None:
        self.stop()
        port = str(self.master_port)
        if self.spawn("salt-setup", "--master-port", port, "--firewall", "own", "-y").wait():
            self.fault("salt-setup failed")
            return
        config = self.master.config
        self.process = self.spawn(
            *("serve", "--listen", f"{config['interface']}:{config['ret_port']}"),
            *("--metrics-listen", f"127.0.0.1:{self.metrics_port}", "--log-level", "debug"),
        )
        record(fronted=self.master.id)

    def wait_until_answering(self) -> None:
        """Until the engine is up the master answers, which proves little."""
        deadline = time.monotonic() + ENGINE_PATIENCE
        while not self.metric("answering") and time.monotonic() < deadline:
            time.sleep(0.1)

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is None:
            return
        if process.poll() is not None:
            self.fault(f"saltgate ended by itself, with status {process.returncode}")
            return
        record(answered=self.sign_ins(*ANSWERS), passed_on=self.sign_ins("passed"))
        process.terminate()
        try:
            process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            process.kill()
            self.fault("saltgate did not stop")


def pytest_sessionstart() -> None:
    if BINARY is None:
        return
    from saltfactories.daemons.master import SaltMaster  # type: ignore[import-not-found]

    prepare = SaltMaster.__attrs_post_init__

    def prepare_with_front(master: Any) -> None:
        prepare(master)
        front = Front(BINARY, master)
        fronts.append(front)
        master.before_start(front.start)
        master.after_start(front.wait_until_answering)
        master.after_terminate(front.stop)

    SaltMaster.__attrs_post_init__ = prepare_with_front


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        record(test=report.nodeid, outcome=report.outcome)


def pytest_unconfigure() -> None:
    for front in fronts:
        front.stop()
