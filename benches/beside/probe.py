"""The benchmark's end of salt_client.py."""

import contextlib
import json
import select
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from harness.process import PATIENCE_SECONDS, BenchError


@dataclass
class Answer:
    result: Any
    seconds: float


@dataclass
class Probe:
    questions: IO[str]
    answers: IO[str]
    log: Path
    is_owed: bool = False

    def send(self, method: str, *arguments: object) -> None:
        # A late answer to a question that was given up must not pass for the next one's.
        if self.is_owed and self.receive(2 * PATIENCE_SECONDS) is None:
            raise BenchError("the Salt client is stuck")
        self.is_owed = True
        print(json.dumps([method, *arguments]), file=self.questions, flush=True)

    def receive(self, timeout: float) -> Answer | None:
        if not select.select([self.answers], [], [], timeout)[0]:
            return None
        if line := self.answers.readline():
            self.is_owed = False
            return Answer(*json.loads(line))
        raise BenchError(f"the Salt client stopped:\n{self.log.read_text()[-2000:]}")

    def ask(self, method: str, *arguments: object) -> Answer:
        self.send(method, *arguments)
        if answer := self.receive(2 * PATIENCE_SECONDS):
            return answer
        raise BenchError(f"the Salt client gave no answer to {method} {arguments}")


@contextlib.contextmanager
def probe(venv: Path, folder: Path, name: str) -> Iterator[Probe]:
    log = folder / f"{name}.log"
    # -I keeps the script's neighbours from hiding modules that Salt imports.
    command = [venv / "bin/python", "-I", Path(__file__).with_name("salt_client.py"), folder]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin
        assert process.stdout
        try:
            yield Probe(process.stdin, process.stdout, log)
        finally:
            process.kill()
