"""The saltgate binary: its daemon and its commands, on one state folder."""

import json
import os
import re
import select
import socket

import pytest

from support.key_files import ShardedKeyFiles
from support.process import REPOSITORY, Daemon, run

BINARY = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/saltgate"


def toml(settings):
    tables = {name: value for name, value in settings.items() if isinstance(value, dict)}
    lines = [
        f"{name} = {json.dumps(value, default=str)}\n"
        for name, value in settings.items()
        if name not in tables
    ]
    return "".join(lines + [f"[{name}]\n{toml(table)}" for name, table in tables.items()])


class Saltgate(Daemon):
    def __init__(self, root):
        if not BINARY.exists():
            pytest.fail(f"{BINARY} is missing: run tests/run", pytrace=False)
        super().__init__(root / "log")
        root.mkdir(exist_ok=True)
        self.config = root / "saltgate.toml"
        self.pki_dir = root / "state"
        self.keys = ShardedKeyFiles(self.pki_dir)
        self.publisher = None

    def start(self, host="127.0.0.1", port=0, **settings):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # Stands where a master's publisher would, to see who was sent there.
        self.publisher = socket.create_server((host, 0), family=family)
        self.publish_port = self.publisher.getsockname()[1]
        self.config.write_text(toml({"publish_port": self.publish_port, **settings}))
        listen = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        flags = ["--state-dir", self.pki_dir, "--listen", listen, "--config", self.config]
        self.spawn(BINARY, "serve", *flags)
        listening = re.compile(r"listening.*address=\S+:(\d+)\D")
        found = self.wait_until("saltgate listen", lambda: listening.search(self.log()))
        self.host, self.port = host, int(found[1])
        return self

    def stop(self):
        super().stop()
        if self.publisher is not None:
            self.publisher.close()

    def publish_port_dialled(self):
        return bool(select.select([self.publisher], [], [], 0)[0])

    def forget_publish_port_calls(self):
        while self.publish_port_dialled():
            self.publisher.accept()[0].close()

    def public_pem(self):
        return (self.pki_dir / "master.pub").read_text()

    def key(self, *flags, **options):
        return run(BINARY, "key", "--state-dir", self.pki_dir, *flags, **options)

    def import_from(self, pki_dir, *flags, **options):
        return run(BINARY, "import", pki_dir, "--state-dir", self.pki_dir, *flags, **options)
