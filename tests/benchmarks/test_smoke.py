"""The benchmark commands, tiny and on debug binaries. Speed and memory are not judged."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

import front
from harness.figures import Figure, ratio
from harness.process import REPOSITORY, TARGET_DIR
from storms import SCENARIOS

ROW = re.compile(r"^  (\S.*?)  +(-?[\d,.]+|nan)(.*)$", re.MULTILINE)
MEASURED_UNIT = re.compile(r" (x|s|ms|B|KB|MB|%) ")


def run(script: str, scratch: Path, *flags: object) -> str:
    """Run a command, and check what holds on any machine: counts, status and cleaning up."""
    command = [sys.executable, REPOSITORY / "benches" / script, "--binaries", TARGET_DIR / "debug"]
    scratch.mkdir()
    done = subprocess.run(
        [str(word) for word in (*command, *flags)],
        env={**os.environ, "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Targets missed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == int("MISSED" in done.stdout)
    missed = [row for row in ROW.findall(done.stdout) if row[2].endswith("MISSED")]
    assert [row for row in missed if not MEASURED_UNIT.match(row[2])] == []
    assert list(scratch.iterdir()) == []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            assert bytes(scratch) not in command_line.read_bytes(), "a daemon was left running"
        except OSError:
            continue
    return done.stdout


@pytest.mark.slow
def test_every_storm_scenario_gives_figures_and_lets_all_minions_in(tmp_path: Path) -> None:
    report = run("storms.py", tmp_path / "scratch", "--scale", 0.002)
    sections = {section.partition(":")[0]: section for section in report.split("\n\n")[1:-1]}
    assert list(sections) == list(SCENARIOS)
    for name, section in sections.items():
        assert re.search(r"(met|MISSED)$", section, re.MULTILINE), f"{name} judges nothing"
    assert re.search(r"minions signed in +20 +exactly 20 +met", sections["storm"])
    assert len(re.findall(r"waves +200 +exactly 200 +met", sections["large-fleet"])) == 2


def test_the_soak_sends_every_kind_and_draws_each_round(tmp_path: Path) -> None:
    svg = tmp_path / "soak.svg"
    report = run("soak.py", tmp_path / "scratch", "--sign-ins", 240, "--rounds", 3, "--svg", svg)
    values = {name: value for name, value, _ in ROW.findall(report)}
    kinds = ("minions signed in", "pending", "denied", "malformed")
    assert [values[kind] for kind in kinds] == ["120", "30", "30", "30"]
    assert int(values["requests received"]) >= 240
    assert float(values["memory at the end"]) > 1
    chart = ElementTree.parse(svg)
    assert [len(chart.findall(f"{{*}}{shape}")) for shape in ("polyline", "circle")] == [2, 6]


def run_nodes(*flags: object) -> str:
    # PostgreSQL may run as another user, who cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        return run("nodes.py", Path(folder) / "scratch", *flags)


@pytest.mark.slow
def test_all_minions_get_in_and_no_key_is_lost_while_a_node_or_the_database_dies() -> None:
    report = run_nodes("--scale", 0.04, "node-killed", "crash")
    assert len(re.findall(r" 400 +exactly 400 +met", report)) == 6


@pytest.mark.slow
def test_the_admission_benchmark_judges_each_figure(tmp_path: Path) -> None:
    report = run("admission.py", tmp_path / "scratch", "--scale", 0.005)
    assert len(re.findall(r"(met|MISSED)$", report, re.MULTILINE)) >= 3


@pytest.mark.slow
def test_the_history_benchmark_judges_each_figure(tmp_path: Path) -> None:
    report = run("history.py", tmp_path / "scratch", "--scale", 0.002)
    assert re.search(r"minions listed with an address +200 +exactly 200 +met", report)
    assert len(re.findall(r"(met|MISSED)$", report, re.MULTILINE)) == 6


@pytest.mark.slow
def test_every_front_scenario_gives_figures_and_the_storm_is_drawn(tmp_path: Path) -> None:
    svg = tmp_path / "storm.svg"
    # pytest's own folders are too deep for Salt's Unix sockets.
    with tempfile.TemporaryDirectory() as short:
        report = run("front.py", Path(short) / "s", "--scale", 0.01, "--svg", svg)
    sections = {section.partition(":")[0]: section for section in report.split("\n\n")[1:-1]}
    assert list(sections) == list(front.SCENARIOS)
    assert len(re.findall(r"added .* under 10 %", sections["relay"])) == 2
    assert re.search(r"jobs that failed +5 +exactly 5 +met", sections["leaks"])
    assert len(re.findall(r"minions signed in +100\b", sections["storm"])) == 2
    assert re.search(r"with saltgate: acknowledged in 5 s .* met", sections["slow-pillar"])
    assert re.search(r"burst, with saltgate: acknowledged +24 ", sections["large-returns"])
    assert len(re.findall(r"sign-ins answered +20\b", sections["patient"])) == 2
    for name in ("cold-start", "pools"):
        assert len(re.findall(r"pillars served +10\b", sections[name])) == 2
    assert len(ElementTree.parse(svg).findall("{*}polyline")) == 2


@pytest.mark.parametrize(
    ("figure", "verdict"),
    [
        (Figure("memory", 149.9, "MB", ("under", 150)), "met"),
        (Figure("memory", 150, "MB", ("under", 150)), "MISSED"),
        (Figure("CPU", 1.3, "x", ("at most", 1.3)), "met"),
        (Figure("CPU", 1.31, "x", ("at most", 1.3)), "MISSED"),
        (Figure("CPU", ratio(0, 0), "x", ("at most", 1.3)), "MISSED"),
        (Figure("closed", 0, "", ("at least", 1)), "MISSED"),
        (Figure("minions", 9, "", ("exactly", 10)), "MISSED"),
    ],
)
def test_a_figure_is_judged_by_its_target(figure: Figure, verdict: str) -> None:
    assert str(figure).split()[-1] == verdict
