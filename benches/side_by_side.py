#!/usr/bin/env python3
"""Compare saltgate with salt-master in sign-ins per CPU second.

Each server in turn gets the same load: accepted keys, and a new connection, nonce and
token for every sign-in. CPU time is that of the server's whole process tree.
The exit status is 1 if the ratio misses its target, and 2 after an error.
"""

import argparse
import contextlib
import getpass
import json
import shutil
import socket
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from harness.daemon import saltgate
from harness.fleet import CALM_IN_FLIGHT, Fleet
from harness.process import (
    LOOPBACK,
    REPOSITORY,
    BenchError,
    Command,
    Server,
    add_binaries_option,
    build_release,
    free_port,
    output_of,
    run_command,
    running,
)

SALT_RELEASE = "3006.30"
# Of the releases and worker counts tried, this pair signs in the most per CPU second.
SALT_WORKERS = 3
# A minion that checks everything does more RSA than the server, and would starve it of cores.
VERIFIED_SHARE = 0.05
TARGET_RATIO = 2.2
TARGET_OVERHEAD = 0.20


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextlib.contextmanager
def salt_master(venv: Path, folder: Path) -> Iterator[Server]:
    port = free_port()
    settings = {
        "id": "bench",
        "root_dir": str(folder),
        "pki_dir": str(folder / "pki"),
        "user": getpass.getuser(),
        "interface": LOOPBACK,
        "ret_port": port,
        "publish_port": free_port(),
        "worker_threads": SALT_WORKERS,
        "auto_accept": True,
        # Gathering these looks names up in DNS, and has no part in a sign-in.
        "disable_grains": ["core"],
    }
    (folder / "master").write_text(json.dumps(settings))
    command = [venv / "bin/salt-master", "-c", folder]
    with running(command, folder / "log", lambda: is_listening(port)) as pid:
        yield Server(pid, port, folder / "pki/master.pub")


def round_flags(fleet: Fleet) -> Command:
    return [*fleet.known(), "--in-flight", CALM_IN_FLIGHT]


def measure(name: str, fleet: Fleet, rounds: int) -> float:
    """Print each round, and return the median of sign-ins per CPU second."""
    fleet.enrol()
    rates: list[float] = []
    for _ in range(rounds):
        run = fleet.run(*round_flags(fleet)).complete()
        if run.cpu_seconds == 0:
            raise BenchError("the run was too short to time: raise --minions")
        rates.append(run.signed_in / run.cpu_seconds)
        print(
            f"{name:<20} {run.signed_in:>9} {run.retries:>8}"
            f" {run.seconds:>8.2f} {run.cpu_seconds:>8.2f} {rates[-1]:>15.0f}",
            flush=True,
        )
    return statistics.median(rates)


def aws_lc_symbols(binaries: Path) -> set[str]:
    """Read from its archives, since its static and assembly functions share no prefix."""
    archives = list(binaries.glob("build/aws-lc-sys-*/out/**/*.a"))
    if not archives:
        raise BenchError(f"{binaries} has no build folder: name one that cargo made")
    lines = output_of(["nm", "--defined-only", *archives]).splitlines()
    return {words[2] for words in map(str.split, lines) if len(words) == 3}


def profile(fleet: Fleet, folder: Path) -> str:
    """Say where saltgate's CPU time goes, from a round of its own: sampling has a cost."""
    perf, data = shutil.which("perf"), folder / "perf.data"
    if perf is None:
        return "No profile: perf is not installed (Debian: linux-perf)."
    record = [perf, "record", "-e", "cpu-clock", "-F", 2999, "-o", data, "-p", fleet.server.pid]
    trial = subprocess.run([*map(str, record), "--", "true"], capture_output=True, check=False)
    if trial.returncode != 0:
        return "No profile: perf may not sample here (see kernel.perf_event_paranoid)."
    output_of([*record, "--", *fleet.command(*round_flags(fleet))])

    aws_lc = aws_lc_symbols(fleet.binaries)
    samples: Counter[str] = Counter()
    for line in output_of([perf, "script", "-i", data, "-F", "ip,sym"]).splitlines():
        address, _, symbol = line.strip().partition(" ")
        in_kernel = int(address, 16) >= 1 << 63
        samples["kernel" if in_kernel else "rsa" if symbol in aws_lc else "rest"] += 1
    if not samples["kernel"]:
        return "No profile: perf may not sample the kernel (see kernel.perf_event_paranoid)."
    rsa, kernel, rest = (samples[part] / samples.total() for part in ("rsa", "kernel", "rest"))
    return (
        f"saltgate's CPU time, from {samples.total()} samples: {rsa:.1%} RSA (AWS-LC),"
        f" {kernel:.1%} kernel, {rest:.1%} outside both (target: at most {TARGET_OVERHEAD:.0%})."
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minions", type=int, default=10_000, help="sign-ins in each round")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each server")
    add_binaries_option(parser)
    options = parser.parse_args()
    if min(options.minions, options.rounds) < 1:
        parser.error("--minions and --rounds must be at least 1")

    binaries = options.binaries or build_release()
    venv = Path(output_of([REPOSITORY / "tests/interop/install", SALT_RELEASE]).strip())

    print(f"{'server':<20} signed in  retries  seconds    CPU s  per CPU second")
    with (
        tempfile.TemporaryDirectory() as folder,
        saltgate(binaries, Path(folder) / "state", {"auto_accept": True}) as daemon,
    ):
        fleet = Fleet(binaries, daemon, options.minions, VERIFIED_SHARE)
        ours = measure("saltgate", fleet, options.rounds)
        shares = profile(fleet, Path(folder))
    with tempfile.TemporaryDirectory() as folder, salt_master(venv, Path(folder)) as server:
        fleet = Fleet(binaries, server, options.minions, VERIFIED_SHARE)
        theirs = measure(f"salt-master {SALT_RELEASE}", fleet, options.rounds)

    print(f"\nMedian sign-ins per CPU second: saltgate {ours:.0f}, salt-master {theirs:.0f}.")
    print(f"Ratio: {ours / theirs:.2f} (target: at least {TARGET_RATIO}).")
    print(shares)
    return ours / theirs >= TARGET_RATIO


if __name__ == "__main__":
    run_command(main)
