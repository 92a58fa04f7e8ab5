"""A throw-away PostgreSQL, run by tests/bin/postgres.py."""

import contextlib
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.process import LOOPBACK, REPOSITORY, BenchError, cpu_seconds, output_of


class Postgres:
    def __init__(self, script: subprocess.Popen[str]) -> None:
        self._script, self._numbers = script, itertools.count()
        self._facts = json.loads(self._answer())
        self._folder = Path(self._facts["folder"])
        # The primary's comes first.
        self.ports = [port for name in ("port", "standby_port") if (port := self._facts[name])]

    def _answer(self) -> str:
        if not self._script.stdout or not (line := self._script.stdout.readline()):
            raise BenchError("PostgreSQL is missing or has failed")
        return str(line)

    def tell(self, command: Literal["stop", "crash", "start", "promote"]) -> None:
        print(command, file=self._script.stdin, flush=True)
        self._answer()
        if command == "promote":
            self.ports.reverse()

    def url(self, database: str, user: str | None = None, ports: Sequence[int] = ()) -> str:
        login = f"{user or self._facts['user']}:{self._facts['password']}"
        hosts = ",".join(f"{LOOPBACK}:{port}" for port in ports or self.ports[:1])
        return f"postgres://{login}@{hosts}/{database}?sslmode=disable"

    def sql(self, statement: str, database: str = "postgres") -> str:
        psql = Path(self._facts["programs"]) / "psql"
        return output_of([psql, "-XqAtc", statement, self.url(database, "postgres")]).strip()

    def database(self) -> "Database":
        """A new, empty one."""
        name = f"fleet_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER {self._facts['user']}")
        return Database(self, name)

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def cpu_seconds(self) -> float:
        pid = int((self._folder / "data/postmaster.pid").read_text().split()[0])
        return cpu_seconds(pid)


@dataclass
class Database:
    server: Postgres
    name: str

    @property
    def url(self) -> str:
        return self.server.url(self.name)

    def sql(self, statement: str) -> str:
        return self.server.sql(statement, self.name)


@contextlib.contextmanager
def postgres(*flags: str) -> Iterator[Postgres]:
    command = [sys.executable, str(REPOSITORY / "tests/bin/postgres.py"), *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as script:
        yield Postgres(script)
