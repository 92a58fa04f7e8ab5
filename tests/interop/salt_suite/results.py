"""What one run of a file recorded, and the comparison of a file's runs."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from chosen import DELIBERATE

# Written last. It holds pytest's exit status, or TIMED_OUT.
ENDING = "ending"
TIMED_OUT = "timed out"


@dataclass
class Run:
    folder: Path
    ending: str
    outcomes: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    masters: int = 0
    answered: int = 0
    passed_on: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Run":
        run = cls(folder, (folder / ENDING).read_text())
        for line in (folder / "records.jsonl").read_text().splitlines():
            record = json.loads(line)
            # A failed subtest or teardown fails the test.
            if "test" in record and run.outcomes.get(record["test"]) != "failed":
                run.outcomes[record["test"]] = record["outcome"]
            if "fault" in record:
                run.faults.append(record["fault"])
            run.masters += "fronted" in record
            run.answered += record.get("answered", 0)
            run.passed_on += record.get("passed_on", 0)
        return run

    def tests(self, outcome: str) -> set[str]:
        return {test for test, found in self.outcomes.items() if found == outcome}

    def __str__(self) -> str:
        counts = [f"{len(self.tests(one))} {one}" for one in ("passed", "failed", "skipped")]
        return ", ".join(counts + [TIMED_OUT] * (self.ending == TIMED_OUT))


@dataclass
class Comparison:
    file: str
    plain: Run
    fronted: list[Run]

    def lost(self) -> set[str]:
        """The tests that passed plain, and in no run through saltgate."""
        return self.plain.tests("passed").difference(*(r.tests("passed") for r in self.fronted))

    def differences(self) -> set[str]:
        return self.lost() - DELIBERATE.keys()

    def problems(self) -> list[str]:
        last = self.fronted[-1]
        found = [
            f"{test} passed plain, but through saltgate: {last.outcomes.get(test, 'did not run')}"
            f" (see {last.folder})"
            for test in sorted(self.differences())
        ]
        found += [f"{fault} in {run.folder}" for run in self.fronted for fault in run.faults]
        if self.plain.ending == TIMED_OUT:
            found.append(f"{self.file} timed out on the plain master (see {self.plain.folder})")
        elif not self.plain.tests("passed"):
            found.append(f"{self.file} passed no test plain (see {self.plain.folder})")
        elif not last.masters:
            found.append(f"{self.file} had no master with saltgate in front (see {last.folder})")
        return found


def problems(comparisons: list[Comparison], fewest_tests: int) -> list[str]:
    found = [problem for one in comparisons for problem in one.problems()]
    passed = sum(len(one.plain.tests("passed")) for one in comparisons)
    if passed < fewest_tests:
        found.append(f"only {passed} tests passed plain, and {fewest_tests} are expected")
    if not any(run.answered for one in comparisons for run in one.fronted):
        found.append("saltgate answered no sign-in itself")
    return found


def summary(comparisons: list[Comparison]) -> str:
    def plain(outcome: str) -> int:
        return sum(len(one.plain.tests(outcome)) for one in comparisons)

    lost = [test for one in comparisons for test in sorted(one.lost())]
    runs = [one.fronted[-1] for one in comparisons]
    lines = [
        f"{len(comparisons)} files. Plain: {plain('passed')} tests passed, "
        f"{plain('failed')} failed, {plain('skipped')} were skipped.",
        f"Of those that passed, {plain('passed') - len(lost)} also passed through saltgate.",
        f"saltgate answered {sum(run.answered for run in runs)} sign-ins and passed on "
        f"{sum(run.passed_on for run in runs)}, in {sum(run.masters for run in runs)} starts.",
    ]
    lines += [f"Deliberate: {test}: {DELIBERATE[test]}" for test in lost if test in DELIBERATE]
    for one in comparisons:
        late = one.plain.tests("passed") - one.fronted[0].tests("passed") - one.lost()
        lines += [f"Passed only at the second try: {test}" for test in sorted(late)]
    return "\n".join(lines)
