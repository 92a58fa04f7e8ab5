#!/usr/bin/env python3
"""Run mixed sign-ins through one saltgate, and draw its memory and descriptors over time.

Half are accepted. The rest are pending, denied, malformed or hung up, in equal parts. They come
in rounds from one bounded fleet, over every plain transport, to a daemon on loopback. The exit
status is 0 if all targets are met, 1 if not, and 2 after an error.
"""

import argparse
import asyncio
import math
import sys
import tempfile
import time
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import chart
from harness.daemon import Daemon, saltgate
from harness.figures import MEGABYTE, Figure, show
from harness.fleet import CALM_IN_FLIGHT, Fleet
from harness.process import add_binaries_option, build_release, run_command
from harness.stores import Stores, key_files
from harness.wire import (
    MALFORMED_REQUEST,
    TRANSPORTS,
    Connection,
    ask,
    at_most,
    run_bounded,
    sign_in_request,
)

# In each round, for each of the four kinds that do not get in, four minions do.
ACCEPTED_FOR_EACH_OTHER = 4
SIGN_INS_PER_GROUP = 2 * ACCEPTED_FOR_EACH_OTHER
WARM_UP_SHARE = 0.2
OTHERS_IN_FLIGHT = 16
SAMPLE_SECONDS = 0.25


@dataclass
class Sample:
    seconds: float
    megabytes: float
    descriptors: int


async def hang_up(port: int, transport: str, request: bytes) -> None:
    """Leave with one request unanswered and a second half sent."""
    with Connection(transport) as connection:
        await connection.open(port)
        frame = connection.frame(request)
        await connection.send(frame + frame[: len(frame) // 2])
        await connection.hang_up()


class Soak:
    def __init__(self, daemon: Daemon, fleet: Fleet, state: Path) -> None:
        self.daemon, self.fleet = daemon, fleet
        chosen = key_files(state, "accepted")[::ACCEPTED_FOR_EACH_OTHER]
        self.known = [(path.name, path.read_text()) for path in chosen]
        self.started = time.monotonic()
        self.under_load: list[Sample] = []
        self.at_rest: list[Sample] = []

    def sample(self) -> Sample:
        megabytes = self.daemon.resident_bytes() / MEGABYTE
        return Sample(time.monotonic() - self.started, megabytes, self.daemon.descriptors())

    def others(self, round_number: int) -> Iterator[Coroutine[None, None, None]]:
        port, other_key = self.daemon.port, self.daemon.master_pub.read_text()
        for number, (minion_id, key) in enumerate(self.known):
            transport = TRANSPORTS[(round_number + number) % len(TRANSPORTS)]
            yield ask(port, transport, sign_in_request(f"waiting-{number}", other_key))
            yield ask(port, transport, sign_in_request(minion_id, other_key))
            yield ask(port, transport, MALFORMED_REQUEST)
            yield hang_up(port, transport, sign_in_request(minion_id, key))

    async def load(self, round_number: int) -> int:
        transport = TRANSPORTS[round_number % len(TRANSPORTS)]
        flags = [*self.fleet.known(), "--in-flight", CALM_IN_FLIGHT, "--transport", transport]
        quiet_descriptors = self.daemon.descriptors()
        minions = asyncio.create_task(asyncio.to_thread(self.fleet.run, *flags))

        async def join_in() -> None:
            # loadgen makes its keys first, and the others would be done before it began.
            while not minions.done() and self.daemon.descriptors() <= quiet_descriptors + 1:
                await asyncio.sleep(0.01)
            await at_most(OTHERS_IN_FLIGHT, self.others(round_number))

        both = asyncio.gather(minions, join_in())
        while not both.done():
            self.under_load.append(self.sample())
            await asyncio.wait([both], timeout=SAMPLE_SECONDS)
        return both.result()[0].signed_in

    def run_round(self, round_number: int) -> int:
        """Return how many of the accepted minions got in."""
        signed_in = run_bounded(self.load(round_number), self.fleet.minions / 50)
        self.daemon.wait_for_connections(0)
        # The connection that asked for the metrics needs a moment to close.
        time.sleep(0.05)
        self.at_rest.append(self.sample())
        return signed_in


def draw(soak: Soak, warm: Sample, sign_ins: int) -> str:
    rests, last = soak.at_rest, soak.at_rest[-1]
    samples = sorted(soak.under_load + rests, key=lambda sample: sample.seconds)
    memory = chart.Panel(
        f"Resident MB: {warm.megabytes:.1f} after warm-up, {last.megabytes:.1f} at the end",
        [(sample.seconds, sample.megabytes) for sample in samples],
        [(sample.seconds, sample.megabytes) for sample in rests],
    )
    descriptors = chart.Panel(
        f"Open descriptors: {warm.descriptors} after warm-up, {last.descriptors} at the end",
        [(sample.seconds, sample.descriptors) for sample in samples],
        [(sample.seconds, sample.descriptors) for sample in rests],
    )
    caption = "Lines: under load. Dots: between rounds, with no minion connected. Shaded: warm-up."
    title = f"saltgate through {sign_ins:,} mixed sign-ins"
    return chart.draw(title, caption, [memory, descriptors], warm.seconds)


def figures(soak: Soak, warm: Sample, signed_in: int) -> Iterator[Figure]:
    daemon, last = soak.daemon, soak.at_rest[-1]
    groups = len(soak.known) * len(soak.at_rest)
    requests = daemon.metric("sign_in_requests_total")
    # A minion that times out on a crowded machine sends another.
    yield Figure("requests received", requests, "", ("at least", groups * SIGN_INS_PER_GROUP))
    yield Figure("minions signed in", signed_in, "", ("exactly", groups * ACCEPTED_FOR_EACH_OTHER))
    # On WebSocket, a request that a crowded machine sheds is answered and not sent again.
    shed = daemon.metric("shed_total", cause="expired")
    for outcome in ("pending", "denied", "malformed"):
        counted = daemon.metric("sign_ins_total", outcome=outcome)
        yield Figure(outcome, counted, "", ("at least", groups - shed))
    abandoned = daemon.metric("shed_total", cause="abandoned")
    yield Figure("hung up before their reply", abandoned, "", ("at least", 1))
    yield Figure("memory after warm-up", warm.megabytes, "MB")
    yield Figure("memory at the end", last.megabytes, "MB")
    growth = 100 * (last.megabytes / warm.megabytes - 1)
    yield Figure("memory growth after warm-up", growth, "%", ("under", 2))
    leaked = last.descriptors - warm.descriptors
    yield Figure("descriptor growth after warm-up", leaked, "", ("at most", 0))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sign-ins", type=int, default=250_000, help="default: %(default)s")
    parser.add_argument(
        "--rounds", type=int, default=25, help="the first fifth is warm-up; default: %(default)s"
    )
    parser.add_argument("--svg", type=Path, default="soak.svg", help="default: %(default)s")
    add_binaries_option(parser)
    options = parser.parse_args()
    if options.sign_ins < 1 or options.rounds < 2:
        parser.error("--sign-ins must be at least 1, and --rounds at least 2")
    if not options.svg.parent.is_dir():
        parser.error(f"--svg: there is no folder {options.svg.parent}")
    return options


def main() -> bool:
    options = parse_options()
    binaries = options.binaries or build_release()
    groups = math.ceil(options.sign_ins / options.rounds / SIGN_INS_PER_GROUP)
    minions = groups * ACCEPTED_FOR_EACH_OTHER
    with tempfile.TemporaryDirectory(prefix="saltgate-soak-") as folder:
        state = Stores(binaries, Path(folder)).holding(minions)
        with saltgate(binaries, state) as daemon:
            soak, signed_in = Soak(daemon, Fleet(binaries, daemon, minions), state), 0
            for number in range(options.rounds):
                signed_in += soak.run_round(number)
                memory = soak.at_rest[-1].megabytes
                print(f"round {number + 1} of {options.rounds}: {memory:.2f} MB", file=sys.stderr)
            warm = soak.at_rest[math.ceil(options.rounds * WARM_UP_SHARE) - 1]
            missed = show(figures(soak, warm, signed_in))
    options.svg.write_text(draw(soak, warm, groups * SIGN_INS_PER_GROUP * options.rounds))
    print(f"Targets missed: {missed}. The chart is in {options.svg}.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
