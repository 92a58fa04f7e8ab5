"""Runs loadgen. All fleets have one seed, so a small one is the start of any larger one."""

import json
from dataclasses import dataclass
from pathlib import Path

from harness.process import LOOPBACK, BenchError, Command, Server, output_of

# Enough to keep every core busy, and few enough that no server is overloaded.
CALM_IN_FLIGHT = 64


@dataclass
class Run:
    """loadgen's report, and the server's CPU time over the same run."""

    minions: int
    signed_in: int
    retries: int
    in_flight: int
    seconds: float
    p99_seconds: float
    cpu_seconds: float
    # loadgen's, in the measured pass.
    own_cpu_seconds: float

    def complete(self) -> "Run":
        """For a run that others are compared with, which is no use unless all got in."""
        if self.signed_in < self.minions:
            raise BenchError(f"only {self.signed_in} of {self.minions} minions got in")
        return self


@dataclass
class Fleet:
    binaries: Path
    server: Server
    minions: int
    verified_share: float = 0

    def command(self, *flags: object) -> Command:
        return [
            *(self.binaries / "loadgen", "--target", f"{LOOPBACK}:{self.server.port}", "--json"),
            *("--seed", 1, "--minions", self.minions, "--verify", self.verified_share),
            *flags,
        ]

    def known(self, scenario: str = "rotation") -> Command:
        """The flags for minions that have signed in before, and so send a token."""
        return ["--scenario", scenario, "--enrolled", "--master-pub", self.server.master_pub]

    def run(self, *flags: object) -> Run:
        before = self.server.cpu_seconds()
        # Status 1 comes with a report: some minions did not get in.
        report = json.loads(output_of(self.command(*flags), good_statuses=(0, 1)))
        return Run(
            minions=report["minions"],
            signed_in=report["signed_in"],
            retries=report["retries"],
            in_flight=report["in_flight"],
            seconds=report["seconds"],
            p99_seconds=report["latency_ms"]["p99"] / 1000 if report["signed_in"] else float("inf"),
            cpu_seconds=self.server.cpu_seconds() - before,
            own_cpu_seconds=report["loadgen"]["cpu_seconds"],
        )

    def enrol(self, in_flight: int = CALM_IN_FLIGHT) -> None:
        self.run("--in-flight", in_flight).complete()

    def calm(self) -> Run:
        """Known minions, as fast as the server answers."""
        return self.run(*self.known(), "--in-flight", CALM_IN_FLIGHT).complete()

    def storm(self, *flags: object) -> Run:
        """Known minions, all at once, with a real minion's timing."""
        return self.run(*self.known(), "--retry", "salt", *flags)

    def steady(self, seconds: float) -> Run:
        """The same minions, spread evenly over `seconds`."""
        return self.run(*self.known("steady"), "--retry", "salt", "--duration", seconds)
