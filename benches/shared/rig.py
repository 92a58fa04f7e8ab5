"""What every scenario with a database is given."""

import contextlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from harness.daemon import Daemon, saltgate
from harness.postgres import Database, Postgres
from scenarios.rig import Rig

OPEN = {"auto_accept": True}


@dataclass
class NodeRig(Rig):
    server: Postgres

    def daemon(
        self, database: Database | None, settings: Mapping[str, object] | None = None
    ) -> contextlib.AbstractContextManager[Daemon]:
        """A node, or else a daemon on files. Each has a new folder, and the same master key."""
        state = self.stores.empty()
        for name in ("master.pem", "master.pub"):
            shutil.copy(self.stores.holding(1) / name, state)
        store = {"store": database.url} if database else {}
        return saltgate(self.binaries, state, {**store, **(settings or {})})


def accepted_keys(database: Database) -> int:
    return int(database.sql("SELECT count(*) FROM saltgate.keys WHERE state = 'accepted'"))
