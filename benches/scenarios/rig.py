"""What every scenario is given."""

import math
from dataclasses import dataclass
from pathlib import Path

from harness.figures import Figure
from harness.fleet import Run
from harness.stores import Stores

FLEET = 10_000


@dataclass
class Rig:
    binaries: Path
    stores: Stores
    scale: float

    def scaled(self, full_size: float) -> int:
        return math.ceil(full_size * self.scale)


def all_in(run: Run, name: str = "minions signed in") -> Figure:
    return Figure(name, run.signed_in, target=("exactly", run.minions))
