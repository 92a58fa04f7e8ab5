"""Measured figures, their targets, and the table that shows them."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

MEGABYTE = 1_000_000

Bound = Literal["under", "at most", "at least", "exactly"]
MEETS = {
    "under": operator.lt,
    "at most": operator.le,
    "at least": operator.ge,
    "exactly": operator.eq,
}


@dataclass
class Figure:
    name: str
    value: float
    unit: str = ""
    # Without a target, the figure only explains the others.
    target: tuple[Bound, float] | None = None

    @property
    def missed(self) -> bool:
        return self.target is not None and not MEETS[self.target[0]](self.value, self.target[1])

    def __str__(self) -> str:
        amount = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:,.2f}"
        line = f"  {self.name:<52}  {amount:>9} {self.unit:<2}"
        if self.target is not None:
            target = f"{self.target[0]} {self.target[1]:,} {self.unit}"
            line += f"  {target:<17}  {'MISSED' if self.missed else 'met'}"
        return line.rstrip()


def ratio(part: float, whole: float) -> float:
    """A run too short to time gives NaN, which meets no target."""
    return part / whole if whole else float("nan")


def show(figures: Iterable[Figure]) -> int:
    """Print each figure as it comes, and return how many missed their targets."""
    missed = 0
    for figure in figures:
        print(figure, flush=True)
        missed += figure.missed
    return missed
