#!/usr/bin/env python3
"""Compare saltgate with salt-master in sign-ins per CPU second.

The servers take turns at the same load: accepted keys, and a new connection, nonce and
token for every sign-in. CPU time is that of the server's whole process tree.
The exit status is 1 if the ratio misses its target, and 2 after an error.
"""

import argparse
import contextlib
import getpass
import json
import socket
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness import chart
from harness.daemon import Daemon, saltgate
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
from harness.profile import NoProfileError, profile

SALT_RELEASE = "3006.30"
# Of the releases and worker counts tried, this pair signs in the most per CPU second.
SALT_WORKERS = 3
# A minion that decrypts everything does more RSA than the server, and would starve it of cores.
VERIFIED_SHARE = 0.01
# By saltgate's back end. They are for 2048-bit keys; larger ones are only reported.
TARGET_RATIOS = {"avx512-ifma": 7.5, "avx512": 4.5, "avx2": 5.5, "aws-lc": 2.2}
TARGET_KERNELS_SHARE = 0.85


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextlib.contextmanager
def salt_master(venv: Path, folder: Path, bits: int) -> Iterator[Server]:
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
        "keysize": bits,
        # Gathering these looks names up in DNS, and has no part in a sign-in.
        "disable_grains": ["core"],
    }
    (folder / "master").write_text(json.dumps(settings))
    command = [venv / "bin/salt-master", "-c", folder]
    with running(command, folder / "log", lambda: is_listening(port)) as pid:
        yield Server(pid, port, folder / "pki/master.pub")


def round_flags(fleet: Fleet) -> Command:
    return [*fleet.known(), "--in-flight", CALM_IN_FLIGHT]


def measure(fleets: Mapping[str, Fleet], rounds: int) -> dict[str, float]:
    """Print each round, and return each server's median of sign-ins per CPU second."""
    print(f"{'server':<20} signed in  retries  seconds    CPU s  per CPU second")
    rates: dict[str, list[float]] = {name: [] for name in fleets}
    for fleet in fleets.values():
        fleet.enrol()
    for name, fleet in [*fleets.items()] * rounds:
        run = fleet.run(*round_flags(fleet)).complete()
        if run.cpu_seconds == 0:
            raise BenchError("the run was too short to time: raise --minions")
        rates[name].append(run.signed_in / run.cpu_seconds)
        print(
            f"{name:<20} {run.signed_in:>9} {run.retries:>8}"
            f" {run.seconds:>8.2f} {run.cpu_seconds:>8.2f} {rates[name][-1]:>15.0f}",
            flush=True,
        )
    return {name: statistics.median(each) for name, each in rates.items()}


def backend_of(daemon: Daemon) -> str:
    return next(name for name in TARGET_RATIOS if daemon.metric("rsa_backend", backend=name))


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, "an unknown processor")


def kernels_share(fleet: Fleet) -> str:
    """If the vector kernels were all of the work, their share of the CPU time would be 100%."""
    try:
        samples = profile(fleet.server.pid, fleet.command(*round_flags(fleet)))
    except NoProfileError as error:
        return f"No profile: {error}."
    lanes = sum(sample.is_in_lanes() for sample in samples) / len(samples)
    linux = sum(sample.in_linux for sample in samples) / len(samples)
    return (
        f"saltgate reaches {lanes:.1%} of what its kernels alone allow"
        f" (target: {TARGET_KERNELS_SHARE:.0%}). Of {len(samples)} samples,"
        f" {linux:.1%} are in Linux, and {1 - lanes - linux:.1%} in the rest of saltgate."
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minions", type=int, default=10_000, help="sign-ins in each round")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each server")
    parser.add_argument("--bits", type=int, default=2048, help="the size of the master keys")
    parser.add_argument("--svg", type=Path, help="draw the result in this file")
    add_binaries_option(parser)
    options = parser.parse_args()
    if min(options.minions, options.rounds) < 1:
        parser.error("--minions and --rounds must be at least 1")

    binaries = options.binaries or build_release()
    venv = Path(output_of([REPOSITORY / "tests/interop/install", SALT_RELEASE]).strip())

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(backend: str) -> Daemon:
            settings = {"auto_accept": True, "keysize": options.bits, "rsa_backend": backend}
            return stack.enter_context(saltgate(binaries, folder / backend, settings))

        backend = backend_of(fastest := start("auto"))
        ours, theirs = f"saltgate, {backend}", f"salt-master {SALT_RELEASE}"
        servers: dict[str, Server] = {ours: fastest}
        if backend != "aws-lc":
            servers["saltgate, aws-lc"] = start("aws-lc")
        servers[theirs] = stack.enter_context(salt_master(venv, folder, options.bits))
        fleets = {
            name: Fleet(binaries, server, options.minions, VERIFIED_SHARE)
            for name, server in servers.items()
        }
        rates = measure(fleets, options.rounds)
        share = "" if backend == "aws-lc" else kernels_share(fleets[ours])

    print("\nMedian sign-ins per CPU second:")
    for name, rate in rates.items():
        print(f"{name:<22}{rate:>6.0f}{rate / rates[theirs]:>7.2f} times")
    target = TARGET_RATIOS[backend] if options.bits == 2048 else 0
    if target:
        print(f"Target for {backend}: at least {target} times.")
    print(share)
    if options.svg:
        caption = f"{options.bits}-bit master key, on {processor()}. From benches/side_by_side.py."
        options.svg.write_text(chart.bars("Sign-ins per CPU second", caption, rates))
    return rates[ours] / rates[theirs] >= target


if __name__ == "__main__":
    run_command(main)
