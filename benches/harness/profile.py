"""Where a daemon's CPU time goes, by `perf`. Sampling has a cost, so it takes a run of its own."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.process import Command, output_of

KERNEL_ADDRESSES = 1 << 63
# Threads that a daemon has as many of as its cores need.
POOLED_THREADS = re.compile(r"rsa-\d+|io|offload")
# These work on one connection or one file, apart from all others.
SEPARATE_CALLS = re.compile(r"__x64_sys_(recvfrom|sendto|close|newfstatat|statx)")
CRYPTOGRAPHY = re.compile(r"saltgate_lanes|saltgate_proto::crypto|crypto_bigint|sha[12]")


class NoProfileError(Exception):
    """This machine cannot take one."""


@dataclass
class Sample:
    thread: str
    in_linux: bool
    # The innermost first. Only Linux's part of a stack is whole.
    symbols: list[str]

    def is_in_lanes(self) -> bool:
        return "saltgate_lanes" in self.symbols[0]

    def is_parallel(self) -> bool:
        """Whether it is sure to hold no lock that other threads need. Any doubt counts against."""
        if not POOLED_THREADS.fullmatch(self.thread):
            return False
        if self.in_linux:
            return any(map(SEPARATE_CALLS.match, self.symbols))
        return bool(CRYPTOGRAPHY.search(self.symbols[0]))


def profile(pid: int, load: Command) -> list[Sample]:
    """Sample the process `pid` while `load` runs."""
    perf = shutil.which("perf")
    if perf is None:
        raise NoProfileError("perf is not installed (Debian: linux-perf)")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "perf.data")
        record = [perf, "record", "-N", "-g", "-e", "cpu-clock", "-F", 2999, "-o", data, "-p", pid]
        trial = subprocess.run([*map(str, record), "--", "true"], capture_output=True, check=False)
        if trial.returncode != 0:
            raise NoProfileError("perf may not sample here (see kernel.perf_event_paranoid)")
        output_of([*record, "--", *load])
        text = output_of([perf, "script", "-i", data, "-F", "comm,ip,sym"])
    samples = []
    for thread, *frames in (
        block.strip().splitlines() for block in text.strip().split("\n\n") if block
    ):
        places = [frame.strip().partition(" ") for frame in frames]
        if places:
            in_linux = int(places[0][0], 16) >= KERNEL_ADDRESSES
            samples.append(Sample(thread.strip(), in_linux, [place[2] for place in places]))
    if not any(sample.in_linux for sample in samples):
        raise NoProfileError("perf may not sample Linux itself (see kernel.perf_event_paranoid)")
    return samples
