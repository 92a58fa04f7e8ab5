"""saltgate with the small master behind it."""

import json
import sys
from pathlib import Path

import pytest

from support.process import Daemon, free_port


class SmallMaster(Daemon):
    def requests(self):
        lines = self.log().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]


@pytest.fixture
def master(gate, owned, tmp_path):
    ports = free_port(), free_port()
    master = owned(SmallMaster(tmp_path / "master.log"))
    # -S keeps every installed package out of its reach.
    program = sys.executable, "-S", Path(__file__).with_name("small_master.py")
    master.spawn(*program, gate.pki_dir / "control.sock", *ports)
    master.wait_for_log("listening")
    master.address = f"127.0.0.1:{ports[0]}"
    gate.start(upstream=master.address, publish_port=ports[1], rotation_merge_seconds=0)
    return master
