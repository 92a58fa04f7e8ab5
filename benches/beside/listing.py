"""What many keys cost a 3008 master for each job, with Salt's listing and with saltgate's."""

import statistics
import time
from collections.abc import Iterator

from beside.rig import Rig, site
from harness.figures import Figure
from harness.process import BenchError, output_of

KEYS = 50_000
# The last release that is slow by itself, and the first that is not.
RELEASES = ("3008.6", "3008.7")
COMMANDS = 3


def key_listing(rig: Rig) -> Iterator[Figure]:
    """`salt MINION test.ping` among 50,000 keys, with each `--key-listing`."""
    rig.close()
    for release, listing in ((release, how) for release in RELEASES for how in ("stock", "fast")):
        with site(rig.binaries, release, "answer", rig.folder, listing) as running:
            folder, minion = running.master.folder, running.through.minion
            key = (folder / "pki/minions" / minion).read_bytes()
            for number in range(rig.scaled(KEYS)):
                (folder / f"pki/minions/other-{number}").write_bytes(key)
            seconds = []
            for _ in range(COMMANDS):
                started = time.monotonic()
                shown = output_of([running.salt, "-c", folder, "-t", 60, minion, "test.ping"])
                seconds.append(time.monotonic() - started)
                if "True" not in shown:
                    raise BenchError(f"test.ping gave {shown!r}")
        yield Figure(
            f"{release}, {listing}: the whole command, median of {COMMANDS}",
            statistics.median(seconds),
            "s",
            ("under", 2) if listing == "fast" else None,
        )
