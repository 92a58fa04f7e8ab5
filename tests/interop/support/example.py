"""examples/master.rs, as a process."""

import json
import re
import subprocess

import pytest

from support.gate import BINARY
from support.process import Daemon, run

EXAMPLE = BINARY.parent / "examples/master"


class ExampleMaster(Daemon):
    def __init__(self, root, *flags):
        if not EXAMPLE.exists():
            pytest.fail(f"{EXAMPLE} is missing: run tests/run", pytrace=False)
        super().__init__(root / "log")
        self.state, self.output, self.host = root / "state", root / "returns", "127.0.0.1"
        flags = [*flags, "--listen", f"{self.host}:0", "--publish-listen", f"{self.host}:0"]
        with self.log_path.open("wb") as log, self.output.open("wb") as output:
            self.process = subprocess.Popen(
                [EXAMPLE, "--state-dir", self.state, *flags],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )

    def start(self):
        listening = re.compile(r"listening on \S+:(\d+),")
        self.port = int(self.wait_until("it listen", lambda: listening.search(self.log()))[1])
        return self

    def publish(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def returns(self, function):
        lines = map(json.loads, self.output.read_text().split("\n")[:-1])
        return {line["id"]: line["return"] for line in lines if line["fun"] == function}

    def call(self, minions, line):
        """Publish once, and give each minion's return."""
        self.publish(line)
        function = line.split()[0]
        for minion in minions:
            minion.wait_until(line, lambda name=minion.id: name in self.returns(function))
        return self.returns(function)

    def key(self, *flags):
        return run(BINARY, "key", "--state-dir", self.state, *flags).stdout
