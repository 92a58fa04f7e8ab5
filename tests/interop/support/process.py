"""Child processes that always end, and waits that always give up."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]

# Only reached on failure, so it can allow for a crowded machine.
PATIENCE = 120


def run(*command, check=True, stdin="", timeout=PATIENCE, **options):
    done = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    if check:
        assert done.returncode == 0, f"{command} gave {done.returncode}\n{done.stdout}{done.stderr}"
    return done


# Below the range for outgoing connections, one of which could take the port before Salt binds it.
# Test processes that run side by side have ports of their own, and so have the benchmarks.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
OWN_PORTS = range(20_000 + WORKER, 30_000, WORKERS)
PORTS = iter(random.sample(OWN_PORTS, len(OWN_PORTS)))


def free_port():
    for port in PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


class Daemon:
    """A process in a group of its own, so that its children stop with it."""

    def __init__(self, log_path):
        self.log_path = log_path
        self.process = None

    def spawn(self, *command):
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_until(self, what, condition):
        """Return the first true value of `condition`; fail if the process ends first."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            ended = self.process.poll() is not None
            if value := condition():
                return value
            if ended:
                break
            time.sleep(0.05)
        raise AssertionError(f"never saw {what}; {self.log_path} ends:\n{self.log()[-4000:]}")

    def wait_for_log(self, text):
        self.wait_until(repr(text), lambda: text in self.log())

    def stop(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(PATIENCE)
            self.process = None
