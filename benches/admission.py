"""What a join by a signed token costs, and a sign-in during a change of the master key."""

import contextlib
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.daemon import Daemon, serving
from harness.figures import Figure, ratio, show
from harness.options import parse_scenarios, scenario_parser
from harness.prepared import Issuer, Minion, send
from harness.process import BenchError, build_release, output_of, run_command

MINIONS, ROUNDS, IN_FLIGHT = 10_000, 3, 256
PROBES = 3000
# How many connections send forged proofs. Each sends the next when it has its reply.
FLOODS = (64, 1000)


@dataclass
class Rig:
    binaries: Path
    folder: Path
    scale: float

    def __post_init__(self) -> None:
        self.minions = [Minion(number) for number in range(max(2, int(MINIONS * self.scale)))]
        self.issuer, self.states = Issuer(), (self.folder / str(it) for it in itertools.count())
        (self.folder / "keys.json").write_text(self.issuer.key_set())

    @contextlib.contextmanager
    def daemon(self, joins: bool) -> Iterator[tuple[Daemon, Path]]:
        """On a new state folder, with a join or else with auto_accept."""
        state = next(self.states)
        join = "name = 'j'\nkind = 'jwt'\nissuer = 'i'\nid = '{name}'\nrequire = { of = 'us' }"
        tables = f"[[join]]\n{join}\njwks_file = 'keys.json'" if joins else ""
        flags, settings = ("--state-dir", state), {"auto_accept": not joins}
        with serving(
            self.binaries, flags, state, state / "master.pub", settings, tables=tables
        ) as daemon:
            yield daemon, state


def storm(daemon: Daemon, requests: list[bytes]) -> tuple[float, float]:
    """Gives the seconds and the server's CPU seconds. All must get in."""

    def accepted() -> float:
        return daemon.metric("sign_ins_total", outcome="accepted")

    before, start, cpu = accepted(), time.perf_counter(), daemon.cpu_seconds()
    send(daemon.port, requests, IN_FLIGHT)
    spent = time.perf_counter() - start, daemon.cpu_seconds() - cpu
    if accepted() - before != len(requests):
        raise BenchError(f"only {accepted() - before} of {len(requests)} minions got in")
    return spent


def join(rig: Rig) -> Iterator[Figure]:
    """New minions join by auto_accept, and by a signed token."""
    plain = [minion.request() for minion in rig.minions]
    proven = [minion.request(proof=rig.issuer.proof(minion)) for minion in rig.minions]
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for _, joins in itertools.product(range(ROUNDS), seconds):
        with rig.daemon(joins) as (daemon, _):
            seconds[joins].append(storm(daemon, proven if joins else plain)[0])
    for name, joins in (("auto_accept", False), ("JWT", True)):
        yield Figure(
            f"joins a second: {name}", ratio(len(plain), statistics.median(seconds[joins]))
        )
    ratios = map(ratio, seconds[False], seconds[True])
    yield Figure(
        "rate against auto_accept: median", statistics.median(ratios), "x", ("at least", 0.8)
    )


def flood(rig: Rig) -> Iterator[Figure]:
    """An accepted minion signs in, alone and beside connections that send forged proofs."""
    own, *others = rig.minions[:1000]
    forger, probes = Issuer(), max(20, int(PROBES * rig.scale))
    forged = [minion.request(proof=forger.proof(minion)) for minion in others]
    with rig.daemon(True) as (daemon, state):
        request = own.request((state / "master.pub").read_text(), rig.issuer.proof(own))
        send(daemon.port, [request, *forged], len(forged))

        def worst() -> float:
            times = send(daemon.port, [request] * probes, 1, pause=0.003)
            return 1000 * statistics.quantiles(times, n=100)[98]

        def refused() -> float:
            return daemon.metric("joins_total", result="refused")

        idle = worst()
        yield Figure("99th percentile: idle", idle, "ms")
        for connections in FLOODS:
            requests = itertools.islice(itertools.cycle(forged), 10**6)
            arguments = (daemon.port, requests, max(1, int(connections * rig.scale)))
            flooder = multiprocessing.get_context("fork").Process(target=send, args=arguments)
            before, start = refused(), time.perf_counter()
            flooder.start()
            try:
                flooded = worst()
            finally:
                flooder.kill()
            rate = (refused() - before) / (time.perf_counter() - start)
            yield Figure(f"{connections} connections: forged proofs a second", rate)
            yield Figure("  99th percentile", flooded, "ms")
            yield Figure("  against idle", ratio(flooded, idle), "x", ("at most", 2))


def rekey(rig: Rig) -> Iterator[Figure]:
    """A storm, and one in which every other minion pins a new key of the same size."""
    with rig.daemon(False) as (usual, plain), rig.daemon(False) as (changing, state):
        command = (rig.binaries / "saltgate", "rekey")
        where = ("--state-dir", state, "--config", state.with_suffix(".toml"))
        output_of([*command, "start", "-y", *where])
        status = json.loads(output_of([*command, "status", "--json", *where]))
        pins = itertools.cycle([status["old_public_key"], status["new_public_key"]])
        ordinary = [minion.request((plain / "master.pub").read_text()) for minion in rig.minions]
        mixed = [minion.request(next(pins)) for minion in rig.minions]
        # The first round accepts the keys, and shows the pins.
        rounds = [(storm(usual, ordinary)[1], storm(changing, mixed)[1]) for _ in range(ROUNDS + 1)]
    ratios = [ratio(during, outside) for outside, during in rounds[1:]]
    yield Figure("CPU against an ordinary storm: highest round", max(ratios), "x")
    yield Figure("the same: median", statistics.median(ratios), "x", ("at most", 1.15))


SCENARIOS = {"join": join, "flood": flood, "rekey": rekey}


def main() -> bool:
    options = parse_scenarios(scenario_parser(__doc__, SCENARIOS), SCENARIOS)
    with tempfile.TemporaryDirectory(prefix="admission-") as name:
        rig, missed = Rig(options.binaries or build_release(), Path(name), options.scale), 0
        for scenario in options.scenarios:
            print(f"\n{scenario}: {SCENARIOS[scenario].__doc__}", flush=True)
            missed += show(SCENARIOS[scenario](rig))
    print(f"\nTargets missed: {missed}.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
