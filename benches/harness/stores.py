"""State folders that hold a fleet's accepted keys. Each size is enrolled only once."""

import hashlib
import itertools
import os
import shutil
from pathlib import Path

from harness.daemon import saltgate
from harness.fleet import Fleet

# New keys are synced in groups, so enrolment is quicker with many under way.
ENROLMENT_IN_FLIGHT = 512


class Stores:
    def __init__(self, binaries: Path, folder: Path) -> None:
        self.binaries = binaries
        self._fresh_paths = (folder / f"state-{number}" for number in itertools.count())
        self._enrolled: dict[int, Path] = {}

    def empty(self) -> Path:
        state = next(self._fresh_paths)
        state.mkdir(mode=0o700)
        return state

    def remember(self, minions: int, state: Path) -> None:
        """Take note of a folder in which a fleet of this size has been enrolled."""
        self._enrolled[minions] = state

    def holding(self, minions: int) -> Path:
        """A folder with just so many accepted keys. It is shared, so add none."""
        if minions not in self._enrolled:
            state = self.empty()
            with saltgate(self.binaries, state, {"auto_accept": True}) as daemon:
                Fleet(self.binaries, daemon, minions).enrol(ENROLMENT_IN_FLIGHT)
            self.remember(minions, state)
        return self._enrolled[minions]

    def copy_holding(self, minions: int) -> Path:
        """A folder of the caller's own, with at least so many keys and no master key yet."""
        size = min((size for size in self._enrolled if size >= minions), default=minions)
        state = self.empty()
        shutil.copytree(self.holding(size) / "keys", state / "keys", copy_function=os.link)
        return state


def key_files(state: Path, key_state: str) -> list[Path]:
    return sorted(state.glob(f"keys/*/{key_state}/*"))


def add_pending_keys(state: Path, count: int, public_key: str) -> None:
    """Fill the store directly, which is far quicker than so many sign-ins."""
    first_in_shard: dict[str, Path] = {}
    for number in range(count):
        minion_id = f"waiting-{number}"
        shard = hashlib.sha256(minion_id.encode()).hexdigest()[:2]
        path = state / "keys" / shard / "pending" / minion_id
        if shard in first_in_shard:
            path.hardlink_to(first_in_shard[shard])
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(public_key)
            first_in_shard[shard] = path
