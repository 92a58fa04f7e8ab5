#!/usr/bin/env python3
"""Compare saltgate with salt-master in sign-ins per CPU second.

Each server in turn gets the same load: accepted keys, and a new connection, nonce and
token for every sign-in. CPU time is that of the server's whole process tree.
"""

import argparse
import contextlib
import getpass
import json
import os
import random
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
SALT_RELEASE = "3006.30"
# Of the releases and worker counts tried, this pair signs in the most per CPU second.
SALT_WORKERS = 3
IN_FLIGHT = 64
# A minion that checks everything does more RSA than the server, and would starve it of cores.
VERIFIED_SHARE = 0.05
TARGET_RATIO = 2.2
TARGET_OVERHEAD = 0.20
START_SECONDS = 60

Command = Sequence[object]


def output_of(command: Command) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def free_port() -> int:
    """Stay below the range for outgoing connections, which the load fills."""
    for port in random.sample(range(20_000, 32_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    sys.exit("no free port")


@dataclass
class Server:
    pid: int
    port: int
    master_pub: Path

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def cpu_seconds(self) -> float:
        """User and system time of the server's process group, ended children included."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                # The fields after the name, which may itself hold spaces and brackets.
                fields = stat.read_bytes().rpartition(b")")[2].split()
                if int(fields[2]) == self.pid:
                    ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def running(command: Command, folder: Path, port: int) -> Iterator[Server]:
    with (folder / "log").open("wb") as log:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
    try:
        server = Server(process.pid, port, folder / "pki/master.pub")
        deadline = time.monotonic() + START_SECONDS
        while not server.is_listening():
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{words[0]} did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def saltgate(binaries: Path, folder: Path) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    flags = ["--state-dir", folder / "pki", "--listen", f"127.0.0.1:{port}", "--auto-accept"]
    return running([binaries / "saltgate", "serve", *flags], folder, port)


def salt_master(venv: Path, folder: Path) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    settings = {
        "id": "bench",
        "root_dir": str(folder),
        "pki_dir": str(folder / "pki"),
        "user": getpass.getuser(),
        "interface": "127.0.0.1",
        "ret_port": port,
        "publish_port": free_port(),
        "worker_threads": SALT_WORKERS,
        "auto_accept": True,
        # Gathering these looks names up in DNS, and has no part in a sign-in.
        "disable_grains": ["core"],
    }
    (folder / "master").write_text(json.dumps(settings))
    return running([venv / "bin/salt-master", "-c", folder], folder, port)


@dataclass
class Load:
    loadgen: Path
    minions: int
    server: Server

    def command(self, *flags: object) -> Command:
        return [
            *(self.loadgen, "--target", f"127.0.0.1:{self.server.port}", "--json", "--seed", 1),
            *("--minions", self.minions, "--in-flight", IN_FLIGHT, "--verify", VERIFIED_SHARE),
            *flags,
        ]

    def enrol(self) -> None:
        output_of(self.command())

    def sign_in_again(self) -> Command:
        cached_key = ("--master-pub", self.server.master_pub)
        return self.command("--scenario", "rotation", "--enrolled", *cached_key)


def measure(name: str, load: Load, rounds: int) -> float:
    """Print each round, and return the median of sign-ins per CPU second."""
    load.enrol()
    rates: list[float] = []
    for _ in range(rounds):
        before = load.server.cpu_seconds()
        report = json.loads(output_of(load.sign_in_again()))
        cpu = load.server.cpu_seconds() - before
        if cpu == 0:
            sys.exit("the run was too short to time: raise --minions")
        rates.append(report["signed_in"] / cpu)
        print(
            f"{name:<20} {report['signed_in']:>9} {report['retries']:>8}"
            f" {report['seconds']:>8.2f} {cpu:>8.2f} {rates[-1]:>15.0f}",
            flush=True,
        )
    return statistics.median(rates)


def aws_lc_symbols(binaries: Path) -> set[str]:
    """Read from its archives, since its static and assembly functions share no prefix."""
    archives = list(binaries.glob("build/aws-lc-sys-*/out/**/*.a"))
    lines = output_of(["nm", "--defined-only", *archives]).splitlines()
    return {words[2] for words in map(str.split, lines) if len(words) == 3}


def profile(load: Load, binaries: Path, folder: Path) -> str:
    """Say where saltgate's CPU time goes, from a round of its own: sampling has a cost."""
    perf, data = shutil.which("perf"), folder / "perf.data"
    if perf is None:
        return "No profile: perf is not installed (Debian: linux-perf)."
    record = [perf, "record", "-e", "cpu-clock", "-F", 2999, "-o", data, "-p", load.server.pid]
    trial = subprocess.run([*map(str, record), "--", "true"], capture_output=True, check=False)
    if trial.returncode != 0:
        return "No profile: perf may not sample here (see kernel.perf_event_paranoid)."
    output_of([*record, "--", *load.sign_in_again()])

    aws_lc = aws_lc_symbols(binaries)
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


def build(debug: bool) -> Path:
    command = ["cargo", "build", "--workspace", *([] if debug else ["--release"])]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    target = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
    return target / ("debug" if debug else "release")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minions", type=int, default=10_000, help="sign-ins in each round")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each server")
    parser.add_argument("--debug", action="store_true", help="use debug binaries, as a smoke test")
    options = parser.parse_args()
    if min(options.minions, options.rounds) < 1:
        parser.error("--minions and --rounds must be at least 1")

    binaries = build(options.debug)
    venv = Path(output_of([REPOSITORY / "tests/interop/install", SALT_RELEASE]).strip())

    print(f"{'server':<20} signed in  retries  seconds    CPU s  per CPU second")
    with tempfile.TemporaryDirectory() as folder, saltgate(binaries, Path(folder)) as server:
        load = Load(binaries / "loadgen", options.minions, server)
        ours = measure("saltgate", load, options.rounds)
        shares = profile(load, binaries, Path(folder))
    with tempfile.TemporaryDirectory() as folder, salt_master(venv, Path(folder)) as server:
        load = Load(binaries / "loadgen", options.minions, server)
        theirs = measure(f"salt-master {SALT_RELEASE}", load, options.rounds)

    print(f"\nMedian sign-ins per CPU second: saltgate {ours:.0f}, salt-master {theirs:.0f}.")
    print(f"Ratio: {ours / theirs:.2f} (target: at least {TARGET_RATIO}).")
    print(shares)


if __name__ == "__main__":
    main()
