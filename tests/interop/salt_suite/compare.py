"""Run Salt's own tests on plain masters and with saltgate in front, and compare. Needs root."""

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from chosen import FEWEST_TESTS, FILES
from results import ENDING, TIMED_OUT, Comparison, Run, problems, summary

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[2]
PLUGIN = "saltgate_plugin"
# Without the first three, most tests that start a master are skipped.
PYTEST_FLAGS = ("--run-slow", "--slow-tests", "--core-tests", "-m", "not destructive_test")


@dataclass
class Suite:
    home: Path
    results: Path
    ip_folder: str
    seconds: int

    def run(self, file: str, side: str) -> Run:
        """Run one file on one side, unless its results are there."""
        output = self.results / file.removesuffix(".py").replace("/", ".") / side
        if not (output / ENDING).exists():
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir(parents=True)
            (output / "records.jsonl").touch()
            (output / ENDING).write_text(self.pytest(file, output, fronted=side != "plain"))
        return Run.read(output)

    def pytest(self, file: str, output: Path, fronted: bool) -> str:
        programs = self.home / "venv/bin"
        environment = {
            "PATH": f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin:{self.ip_folder}",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(self.results / "bin"),
            "SUITE_OUTPUT": str(output),
        }
        if fronted:
            environment["SUITE_SALTGATE"] = str(self.results / "bin/saltgate")
        command: list[str | Path] = [
            *(HERE / "isolate", self.home.parent, self.home / "source", output),
            *(programs / "python", "-m", "pytest", "-p", PLUGIN, *PYTEST_FLAGS),
            *("--rootdir=.", "-v", "-ra", "--durations=5", file),
        ]
        with (output / "pytest.log").open("wb") as log:
            try:
                status = subprocess.call(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=self.seconds,
                )
            except subprocess.TimeoutExpired:
                return TIMED_OUT
        # From 2 on, pytest was interrupted or could not start. Such a run is not kept.
        if status not in (0, 1):
            sys.exit(f"{file} ended with status {status}: see {output / 'pytest.log'}")
        return str(status)

    def compare(self, file: str) -> Comparison:
        started = time.monotonic()
        with ThreadPoolExecutor() as sides:
            plain, fronted = sides.map(self.run, (file, file), ("plain", "saltgate"))
        comparison = Comparison(file, plain, [fronted])
        if comparison.differences():
            comparison.fronted.append(self.run(file, "saltgate-again"))
        lines = [f"{file} ({time.monotonic() - started:.0f} s)", f"  plain:    {plain}"]
        lines += [f"  saltgate: {r}; {r.answered} sign-ins answered" for r in comparison.fronted]
        print("\n".join(lines), flush=True)
        return comparison


def options() -> argparse.Namespace:
    target = Path(os.environ.get("CARGO_TARGET_DIR", PROJECT / "target"))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", help="files of Salt's source release [default: those in chosen.py]")
    add("--binaries", type=Path, default=target / "debug", help="the folder that has saltgate")
    add("--resume", action="store_true", help="keep the results that this binary already has")
    add("--seconds", type=int, default=900, help="the time limit for one file")
    add("--jobs", type=int, default=2, help="how many files run at once, each on both sides")
    return parser.parse_args()


def printed_by(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def main() -> int:
    given = options()
    binary = given.binaries / "saltgate"
    if os.geteuid() != 0:
        sys.exit("Salt's own tests need root, to run in namespaces of their own")
    if not binary.is_file():
        sys.exit(f"{binary} is missing: run cargo build, or name its folder with --binaries")
    home = Path(printed_by(HERE / "install")).resolve()
    ip_folder = printed_by(PROJECT / "tests/bin/install-package", "iproute2")

    lock = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"another run is using {home}")
    results = home / "results" / hashlib.sha256(binary.read_bytes()).hexdigest()[:12]
    if not given.resume:
        shutil.rmtree(results.parent, ignore_errors=True)
    # Copies, because the tests may not see the checkout, and a build may replace the binary.
    (results / "bin").mkdir(parents=True, exist_ok=True)
    for needed in (binary, HERE / f"{PLUGIN}.py"):
        shutil.copy(needed, results / "bin")

    files = given.files or FILES
    print(f"Running {len(files)} of Salt's test files. Logs are in {results}", flush=True)
    with ThreadPoolExecutor(given.jobs) as jobs:
        comparisons = list(jobs.map(Suite(home, results, ip_folder, given.seconds).compare, files))
    print(summary(comparisons))
    found = problems(comparisons, 1 if given.files else FEWEST_TESTS)
    for problem in found:
        print(f"FAILED: {problem}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
