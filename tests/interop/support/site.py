"""A stock master with saltgate in front of it, set up as the manual says."""

import contextlib
import json
import time

from support.client import Connection, SignIn
from support.controls import Bus, Console, ConsoleError
from support.front import Front
from support.keys import private_key
from support.master import SaltMaster
from support.minion import TOLD_TO_WAIT, Minion
from support.process import PATIENCE, free_port, run
from support.releases import program
from support.streams import connect

# As a setting's value: leave it to Salt's default.
DEFAULT = object()

SECONDS_BETWEEN_PINGS = 3


def edit_settings(path, **settings):
    merged = json.loads(path.read_text()) | settings
    kept = {name: value for name, value in merged.items() if value is not DEFAULT}
    path.write_text(json.dumps(kept, indent=2, default=str))


class Site(contextlib.ExitStack):
    def __init__(self, root, release, transport="zeromq", **settings):
        super().__init__()
        self.root, self.release, self.transport = root, release, transport
        self.master = self.own(SaltMaster(root, release, transport=transport))
        for folder in ("states", "pillar"):
            (root / folder).mkdir()
        self.configure(
            file_roots={"base": [root / "states"]},
            pillar_roots={"base": [root / "pillar"]},
            worker_threads=2,
            # Where saltgate does not hurry it, a rotation waits for a round of maintenance.
            loop_interval=1,
        )
        self.configure(**settings)
        written = json.loads((root / "master").read_text())
        self.front = self.own(Front(root, written["interface"], written["ret_port"]))
        self.front.command("salt-setup", "--master-port", free_port(), "-y")
        self.console = None
        # The words that go before one of Salt's programs.
        self.launcher = ()
        self.bus = Bus(root / "s")
        self.callback(self.bus.close)

    def own(self, daemon):
        self.callback(daemon.stop)
        return daemon

    def configure(self, **settings):
        edit_settings(self.root / "master", **settings)

    def command(self, name):
        return *self.launcher, program(self.release, name), "-c", self.root

    def start_master(self):
        # A killed master leaves this, and its successor would take it to be running.
        for pid_file in self.root.glob("var/run/salt-master.pid"):
            pid_file.unlink()
        self.master.spawn(*self.command("salt-master"))
        self.console = self.console or self.own(Console(self.master))
        self.master.wait_until("the event bus", self.bus.listen)

    def stop_master(self):
        self.master.process.terminate()
        self.master.process.wait(PATIENCE)
        self.master.stop()
        self.bus.close()

    def start(self):
        self.start_master()
        self.front.start().wait_until_answering()
        return self

    def minion(self, name="web1", release=None, **settings):
        root = self.root / name
        root.mkdir()
        minion = Minion(root, release or self.release, self.front, transport=self.transport)
        # By default a minion waits up to a minute before it signs in again or reconnects.
        eager = {"random_reauth_delay": 1, "recon_default": 100, "recon_max": 1000}
        minion.id = name
        edit_settings(root / "minion", id=name, **eager | settings)
        return self.own(minion)

    def admit(self, minion):
        """Start a minion, accept it with salt-key once it is pending, and wait until it listens."""
        minion.start()
        minion.wait_for_log(TOLD_TO_WAIT)
        run(*self.command("salt-key"), "-a", minion.id, "-y")
        self.wait_for_start(minion)
        self.reach(minion)
        return minion

    def wait_for_start(self, minion):
        minion.wait_until("its start", lambda: self.bus.events(f"salt/minion/{minion.id}/start"))

    def publish(self, target, function, *arguments, kind="glob"):
        self.bus.listen()
        return self.console.ask("publish", target, kind, function, arguments)

    def returns(self, jid, minion):
        return self.bus.events(f"salt/job/{jid}/ret/{minion.id}")

    def call(self, minion, function, *arguments):
        """Publish a job once, and give what it returns."""
        jid = self.publish(minion.id, function, *arguments)
        return minion.wait_until(function, lambda: self.returns(jid, minion))[0]["return"]

    def reach(self, minion, kind="glob"):
        """Ping until one is answered: Salt loses the jobs of a minion that is still connecting."""
        jids, due = [], 0

        def answered():
            nonlocal due
            if any(event["return"] is True for jid in jids for event in self.returns(jid, minion)):
                return True
            if time.monotonic() > due:
                with contextlib.suppress(ConsoleError):
                    jids.append(self.publish(minion.id, "test.ping", kind=kind))
                due = time.monotonic() + SECONDS_BETWEEN_PINGS
            return False

        minion.wait_until("an answer to test.ping", answered)

    def connect(self):
        if self.transport == "zeromq":
            return Connection(self.front.port, self.front.host)
        return connect(self.transport, self.front.port)

    def sign_in(self, minion_id, key=None, **fields):
        """Sign in with the test client, which costs far less than another minion."""
        key = private_key(key or "visitor")
        with self.connect() as connection:
            return SignIn(self.master.public_pem(), minion_id, key, **fields).send(connection)

    def publish_key(self, minion_id):
        """The key that the test client is given under that id, if it gets in."""
        request = SignIn(self.master.public_pem(), minion_id, private_key("visitor"))
        with self.connect() as connection:
            return request.publish_key if request.send(connection) == "accepted" else None

    def assert_saltgate_answered(self):
        assert self.front.sign_ins("accepted") > 0
        assert self.front.sign_ins("passed") == 0
        assert self.front.relayed("return") > 0
