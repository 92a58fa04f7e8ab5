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
import shutil
import socket
import statistics
import subprocess
import tempfile
from collections import Counter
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

SALT_RELEASE = "3006.30"
# Of the releases and worker counts tried, this pair signs in the most per CPU second.
SALT_WORKERS = 3
# A minion that checks everything does more RSA than the server, and would starve it of cores.
VERIFIED_SHARE = 0.05
# By saltgate's back end. They are for 2048-bit keys; larger ones are only reported.
TARGET_RATIOS = {"avx512-ifma": 8, "avx2": 4.5, "aws-lc": 2.2}
TARGET_OVERHEAD = 0.20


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
        is_rsa = symbol in aws_lc or "saltgate_lanes" in symbol
        samples["kernel" if in_kernel else "rsa" if is_rsa else "rest"] += 1
    if not samples["kernel"]:
        return "No profile: perf may not sample the kernel (see kernel.perf_event_paranoid)."
    rsa, kernel, rest = (samples[part] / samples.total() for part in ("rsa", "kernel", "rest"))
    return (
        f"saltgate's CPU time, from {samples.total()} samples: {rsa:.1%} RSA,"
        f" {kernel:.1%} kernel, {rest:.1%} outside both (target: at most {TARGET_OVERHEAD:.0%})."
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
        shares = profile(fleets[ours], folder)

    print("\nMedian sign-ins per CPU second:")
    for name, rate in rates.items():
        print(f"{name:<22}{rate:>6.0f}{rate / rates[theirs]:>7.2f} times")
    target = TARGET_RATIOS[backend] if options.bits == 2048 else 0
    if target:
        print(f"Target for {backend}: at least {target} times.")
    print(shares)
    if options.svg:
        caption = f"{options.bits}-bit master key, on {processor()}. From benches/side_by_side.py."
        options.svg.write_text(chart.bars("Sign-ins per CPU second", caption, rates))
    return rates[ours] / rates[theirs] >= target


if __name__ == "__main__":
    run_command(main)
