"""An unmodified salt-minion daemon."""

from support.master import write_salt_config
from support.process import Daemon
from support.releases import program

TOLD_TO_WAIT = "The Salt Master has cached the public key"
DISTRUSTS_MASTER = "The Salt Master server's public key did not authenticate"


class Minion(Daemon):
    def __init__(self, root, release, server, **settings):
        super().__init__(root / "log")
        self.root = root
        self.release = release
        self.id = "web1"
        self.pki_dir = root / "pki"
        self.cached_master_key = self.pki_dir / "minion_master.pub"
        write_salt_config(
            root / "minion",
            id=self.id,
            master=server.host,
            master_port=server.port,
            ipv6=":" in server.host,
            acceptance_wait_time=1,
            log_level="info",
            **settings,
        )

    def start(self):
        # A killed minion leaves these, and its successor would take it to be running.
        for pid_file in self.root.glob("var/run/*.pid"):
            pid_file.unlink()
        self.spawn(program(self.release, "salt-minion"), "-c", self.root)
        return self

    def restart(self, gate):
        self.stop()
        gate.forget_publish_port_calls()
        self.start()

    def public_pem(self):
        return (self.pki_dir / "minion.pub").read_text()

    def assert_signs_in(self, gate):
        """Judge by what the minion does next, not by what the server says.

        Only an accept names the publish port, and a minion dials it only once it has
        decrypted the keys and checked the signatures, the nonce and its token.
        """
        # Under TLS, 3007's WebSocket subscriber raises an error of its own as it dials.
        tried = f"exception while connecting to {gate.host}:{gate.publish_port} "
        self.wait_until(
            "the minion dial the publish port",
            lambda: gate.publish_port_dialled() or tried in self.log(),
        )
        assert self.cached_master_key.read_text().strip() == gate.public_pem().strip()
