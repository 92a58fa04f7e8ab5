"""A stock salt-master on loopback, with saltgate in front of it and its own port left open."""

import base64
import contextlib
import getpass
import json
import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.daemon import Daemon, serving
from harness.process import LOOPBACK, Server, free_port, output_of, running, wait_until
from harness.wire import pack

WORKERS = 3
# As in 3008's own layout, sign-ins have a worker to themselves and hold up nothing else.
POOLS = {
    "auth": {"worker_count": 1, "commands": ["_auth"]},
    "default": {"worker_count": WORKERS, "commands": ["*"]},
}
PILLAR = {
    "top.sls": "base:\n  '*':\n    - common\n",
    "common.sls": (
        "name: {{ grains['id'] }}\nfamily: {{ grains.get('os_family', 'none') }}\n"
        "{% if 'delay' in grains %}slept: {{ salt['test.sleep'](grains['delay']) }}{% endif %}\n"
    ),
}
SESSION_KEY_BYTES = 56


def write_settings(file: Path, **settings: object) -> None:
    """Everything stays inside the file's folder. JSON is YAML."""
    folder = file.parent
    (folder / "pki").mkdir(mode=0o700, parents=True)
    common = {
        "root_dir": str(folder),
        "pki_dir": str(folder / "pki"),
        "cachedir": str(folder / "cache"),
        # The path of a Unix socket is limited to 107 bytes.
        "sock_dir": str(folder / "s"),
        "user": getpass.getuser(),
        # These take seconds to gather, and look names up in DNS.
        "disable_grains": ["core", "disks", "zfs"],
    }
    file.write_text(json.dumps(common | settings))


@dataclass
class Master(Server):
    folder: Path
    publish_port: int
    gate: Daemon

    def accept(self, keys: Iterable[Path]) -> None:
        """Make it as if these minions had signed in before: each has a key and a session."""
        sessions = self.folder / "cache/sessions"
        sessions.mkdir(exist_ok=True)
        for key in keys:
            accepted, session = self.folder / "pki/minions" / key.name, sessions / key.name
            if not accepted.exists():
                accepted.write_bytes(key.read_bytes())
                session.touch(0o600)
                session.write_bytes(base64.b64encode(os.urandom(SESSION_KEY_BYTES)))

    def fire(self, tag: str, **data: str) -> None:
        """Put an event on the bus, as the tools of 3006.30 do."""
        body = f"{tag}\n\n".encode() + pack(data)
        frame = b"\x82\xa4head\x80\xa4body\xc5" + len(body).to_bytes(2) + body
        with socket.socket(socket.AF_UNIX) as bus:
            bus.connect(str(self.folder / "s/master_event_pull.ipc"))
            bus.sendall(len(frame).to_bytes(4, "big") + frame)

    def memory_bytes(self) -> int:
        """Of all its processes, with the pages that they share counted once."""
        total = 0
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                if os.getpgid(int(process.name)) == self.pid:
                    rollup = (process / "smaps_rollup").read_text()
                    total += int(rollup.partition("\nPss:")[2].split()[0]) * 1024
        return total


@contextlib.contextmanager
def master(
    binaries: Path,
    venv: Path,
    folder: Path,
    pools: bool = False,
    mode: str = "answer",
    key_listing: str = "stock",
    key_from: Path | None = None,
    store: str | None = None,
    auth_events: bool = True,
) -> Iterator[Master]:
    port, publish_port = free_port(), free_port()
    write_settings(
        folder / "master",
        id="bench",
        interface=LOOPBACK,
        publish_port=publish_port,
        # For the real minions. Simulated ones are in the folder before they come.
        auto_accept=True,
        file_roots={"base": [str(folder / "files")]},
        pillar_roots={"base": [str(folder / "pillar")]},
        worker_threads=WORKERS,
        auth_events=auth_events,
        **({"worker_pools": POOLS} if pools else {}),
    )
    for name in ("master.pem", "master.pub") if key_from else ():
        shutil.copy(f"{key_from}/{name}", folder / "pki")
    for name in ("files", "pillar"):
        (folder / name).mkdir()
    for name, text in PILLAR.items():
        (folder / "pillar" / name).write_text(text)
    etc = ("--salt-config", folder)
    choices = ("--master-port", port, "--key-listing", key_listing)
    output_of([binaries / "saltgate", "salt-setup", *etc, *choices, "-y"])
    public_key = folder / "pki/master.pub"
    flags = (*etc, "--mode", mode, *(("--store", store) if store else ()))
    with (
        running([venv / "bin/salt-master", "-c", folder], folder / "log", lambda: True) as pid,
        serving(binaries, flags, folder / "saltgate", public_key) as gate,
    ):
        if mode == "answer":
            wait_until("saltgate to answer for the master", lambda: gate.metric("answering"))
        yield Master(pid, port, public_key, folder, publish_port, gate)
