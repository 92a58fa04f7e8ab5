"""A stock salt-master and its salt-key."""

import getpass
import json

from support.client import Connection
from support.key_files import FlatKeyFiles
from support.process import Daemon, free_port, run
from support.releases import program


def write_salt_config(path, **settings):
    """Write a master or minion file that keeps everything inside its own folder."""
    common = {
        "root_dir": str(path.parent),
        "pki_dir": str(path.parent / "pki"),
        "cachedir": str(path.parent / "cache"),
        # Unix socket paths are limited to 107 bytes.
        "sock_dir": str(path.parent / "s"),
        "user": getpass.getuser(),
        # The core grains take seconds to gather, and look names up in DNS.
        "disable_grains": ["core", "disks", "zfs"],
    }
    for folder in ("pki", "cache"):
        (path.parent / folder).mkdir(mode=0o700)
    # JSON is YAML.
    path.write_text(json.dumps(common | settings, indent=2))


class SaltMaster(Daemon):
    def __init__(self, root, release, **settings):
        super().__init__(root / "log")
        self.root = root
        self.release = release
        self.pki_dir = root / "pki"
        self.keys = FlatKeyFiles(self.pki_dir)
        self.host = "127.0.0.1"
        self.port = free_port()
        write_salt_config(
            root / "master",
            id="testmaster",
            interface=self.host,
            ret_port=self.port,
            publish_port=free_port(),
            worker_threads=1,
            **settings,
        )

    def start(self):
        self.spawn(program(self.release, "salt-master"), "-c", self.root)
        self.wait_until("a reply from salt-master", self.answers)
        return self

    def answers(self):
        with Connection(self.port) as connection:
            return connection.exchange("probe", timeout=1) is not None

    def public_pem(self):
        return (self.pki_dir / "master.pub").read_text()

    def key(self, *flags, **options):
        return run(program(self.release, "salt-key"), "-c", self.root, *flags, **options)
