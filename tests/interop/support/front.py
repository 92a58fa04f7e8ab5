"""The saltgate daemon in front of a stock master."""

import http.client
import re
import signal

import pytest

from support.gate import BINARY, toml
from support.process import PATIENCE, Daemon, free_port, run


class Front(Daemon):
    def __init__(self, etc, host, port):
        if not BINARY.exists():
            pytest.fail(f"{BINARY} is missing: run tests/run", pytrace=False)
        super().__init__(etc / "saltgate.log")
        self.etc, self.host, self.port = etc, host, port
        self.config = etc / "saltgate.toml"
        self.config.touch()
        # The flags that name a shared database.
        self.store = ()
        self.metrics_port = free_port()

    def command(self, name, *flags):
        return run(BINARY, *name.split(), "--salt-config", self.etc, *self.store, *flags)

    def start(self, *flags):
        self.spawn(
            *(BINARY, "serve", "--salt-config", self.etc, "--config", self.config),
            *("--listen", f"{self.host}:{self.port}", "--log-level", "debug"),
            *("--metrics-listen", f"127.0.0.1:{self.metrics_port}", *self.store, *flags),
        )
        self.wait_for_log("listening")
        return self

    def terminate(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log()[-4000:]
        self.process = None

    def reload(self, **settings):
        before = self.metric("reloads_total", result="applied")
        self.config.write_text(toml(settings))
        self.process.send_signal(signal.SIGHUP)
        self.wait_until("a reload", lambda: self.metric("reloads_total", result="applied") > before)

    def scrape(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.metrics_port, timeout=PATIENCE)
        try:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()
        finally:
            connection.close()

    def metric(self, name, **labels):
        name += "".join(f'{{{label}="{value}"}}' for label, value in labels.items())
        found = re.search(rf"^saltgate_{re.escape(name)} (\d+)$", self.scrape(), re.MULTILINE)
        assert found, f"no metric {name}"
        return int(found[1])

    def sign_ins(self, outcome):
        return self.metric("sign_ins_total", outcome=outcome)

    def relayed(self, kind):
        return self.metric("relayed_total", **{"class": kind})

    def wait_for_sign_ins(self, outcome, count=1):
        self.wait_until(f"{count} {outcome} sign-ins", lambda: self.sign_ins(outcome) >= count)

    def wait_until_answering(self, answering=True):
        self.wait_until(f"answering={answering}", lambda: self.metric("answering") == answering)
