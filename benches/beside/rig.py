"""What every scenario is given: a master, saltgate, and a real minion on each way in."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from beside.master import Master, master, write_settings
from beside.probe import Probe, probe
from harness.chart import Curve
from harness.fleet import Fleet
from harness.process import LOOPBACK, REPOSITORY, Server, output_of, running, wait_until
from harness.stores import Stores, key_files

RELEASE, POOLED_RELEASE = "3006.30", "3008.7"
VERIFIED_SHARE = 0.01


@dataclass
class Way:
    """A port for minions, and the real minion that uses it."""

    server: Server
    minion: str
    # For that minion's own calls. Two minions in one process would share their modules' settings.
    caller: Probe


@dataclass
class Site:
    release: str
    mode: str
    master: Master
    probe: Probe
    through: Way
    direct: Way
    salt: Path
    # A master that has been swamped goes on working off its queue long after the load is gone.
    is_spent: bool = False


@contextlib.contextmanager
def site(
    binaries: Path, release: str, mode: str, parent: Path, key_listing: str = "stock"
) -> Iterator[Site]:
    venv = Path(output_of([REPOSITORY / "tests/interop/install", release]).strip())
    with contextlib.ExitStack() as stack:
        # Its name is short, for the sake of the Unix sockets in it.
        scratch = tempfile.TemporaryDirectory(prefix="", dir=parent, ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch))
        pools = release == POOLED_RELEASE
        server = stack.enter_context(
            master(binaries, venv, folder / "master", pools, mode, key_listing)
        )
        ways = [
            Way(target, name, stack.enter_context(probe(venv, folder, name)))
            for target, name in ((server.gate, "a"), (server, "b"))
        ]
        for way in ways:
            home = folder / way.minion
            write_settings(
                home / "minion",
                id=way.minion,
                master=LOOPBACK,
                master_port=way.server.port,
                acceptance_wait_time=1,
                log_level="info",
            )
            command = [venv / "bin/salt-minion", "-c", home]
            stack.enter_context(running(command, home / "log", lambda: True))
        client = stack.enter_context(probe(venv, folder, "client"))
        for way in ways:
            wait_for_minion(client, way.minion, folder / way.minion / "log")
        yield Site(
            release, mode, server, client, through=ways[0], direct=ways[1], salt=venv / "bin/salt"
        )


def wait_for_minion(client: Probe, minion: str, log: Path) -> None:
    wait_until("a minion to start", lambda: "ready to receive requests" in log.read_text())
    wait_until("a minion's first return", lambda: client.ask("ping", minion, 2).result)


@dataclass
class Rig:
    binaries: Path
    folder: Path
    scale: float
    # The largest fleet of the run. Its keys serve the smaller ones too.
    most_minions: int
    storm_curves: list[Curve] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stores = Stores(self.binaries, self.folder)
        self._stack = contextlib.ExitStack()
        self._site: Site | None = None

    def scaled(self, full_size: float, least: int = 1) -> int:
        return max(least, math.ceil(full_size * self.scale))

    def site(self, release: str = RELEASE, mode: str = "answer") -> Site:
        """The one that is running, if it will do."""
        if (
            self._site is None
            or self._site.is_spent
            or (self._site.release, self._site.mode) != (release, mode)
        ):
            self.close()
            self._site = self._stack.enter_context(site(self.binaries, release, mode, self.folder))
        return self._site

    def accept(self, master: Master, minions: int) -> None:
        state = self._stores.holding(self.scaled(self.most_minions))
        master.accept(sorted(key_files(state, "accepted"), key=lambda key: key.name)[:minions])

    def fleet(self, way: Way, minions: int) -> Fleet:
        return Fleet(self.binaries, way.server, minions, VERIFIED_SHARE)

    def close(self) -> None:
        self._site = None
        self._stack.close()
