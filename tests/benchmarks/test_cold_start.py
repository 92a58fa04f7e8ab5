"""loadgen's cold start against a real master, directly and through saltgate."""

import json
import tempfile
from pathlib import Path

import pytest

from beside.master import master
from harness.fleet import Fleet
from harness.process import REPOSITORY, TARGET_DIR, output_of

MINIONS = 3


@pytest.mark.parametrize("release", ["3006.30", pytest.param("3008.7", marks=pytest.mark.slow)])
def test_each_minion_gets_a_pillar_that_verifies(release: str) -> None:
    binaries = TARGET_DIR / "debug"
    venv = Path(output_of([REPOSITORY / "tests/interop/install", "--find", release]).strip())
    # pytest's own folders are too deep for Salt's Unix sockets.
    with (
        tempfile.TemporaryDirectory() as folder,
        master(binaries, venv, Path(folder) / "master") as server,
    ):
        for target in (server.gate, server):
            command = Fleet(binaries, target, MINIONS, 1).command("--scenario", "cold-start")
            report = json.loads(output_of(command))
            pillar = report["pillar"]
            assert (report["signed_in"], pillar["served"], pillar["verified"]) == (MINIONS,) * 3
            assert pillar["requests"] == MINIONS
            assert pillar["seconds"] > report["seconds"]
        # The master caches the grains that it rendered a pillar from.
        cached = [file for file in (server.folder / "cache").rglob("*.p") if file.is_file()]
        assert sum(b"bookworm" in file.read_bytes() for file in cached) == MINIONS
