"""Building the binaries, and child processes that end when the benchmark does."""

import argparse
import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET_DIR = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
LOOPBACK = "127.0.0.1"
# Only reached on failure, so it can allow for a crowded machine.
PATIENCE_SECONDS = 60

Command = Sequence[object]


class BenchError(Exception):
    """The measurement could not be made."""


def run_command(main: Callable[[], bool]) -> NoReturn:
    """Exit with 0 if every target was met, 1 if not, and 2 if `main` could not find out."""
    # Servers have sessions of their own, so only unwinding stops them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        sys.exit(0 if main() else 1)
    except (BenchError, OSError, EOFError) as error:
        print(f"error: {str(error) or repr(error)}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def add_binaries_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--binaries",
        type=lambda text: Path(text).resolve(),
        metavar="DIR",
        help="use the saltgate and loadgen in DIR (default: make a release build)",
    )


def build_release() -> Path:
    if subprocess.call(["cargo", "build", "--workspace", "--release"], cwd=REPOSITORY) != 0:
        raise BenchError("the build failed")
    return TARGET_DIR / "release"


def output_of(command: Command, good_statuses: Sequence[int] = (0,)) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode not in good_statuses:
        raise BenchError(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"gave up waiting for {what}")
        time.sleep(0.05)


def free_port() -> int:
    """Stay below the range for outgoing connections, which the load fills."""
    for port in random.sample(range(30_000, 32_700), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port
    raise BenchError("no free port")


@contextlib.contextmanager
def running(command: Command, log: Path, is_ready: Callable[[], object]) -> Iterator[int]:
    """Start a server in a process group of its own, and give the group's id once it is ready."""
    words = [str(word) for word in command]
    with log.open("wb") as output:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        wait_until(f"{words[0]} to start", lambda: process.poll() is not None or is_ready())
        if process.poll() is not None:
            raise BenchError(f"{words[0]} did not start:\n{log.read_text()[-2000:]}")
        yield process.pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def cpu_seconds(pid: int) -> float:
    """User and system time of a process, its group and its children, ended ones included."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            # The fields after the name, which may itself hold spaces and brackets.
            fields = stat.read_bytes().rpartition(b")")[2].split()
            if pid in (int(stat.parent.name), int(fields[1]), int(fields[2])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


@dataclass
class Server:
    """A sign-in server on loopback."""

    pid: int
    port: int
    master_pub: Path

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.pid)
