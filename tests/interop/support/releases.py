"""The Salt releases under test, and where they are installed."""

import functools
from pathlib import Path

import pytest

from support.process import REPOSITORY, run

RELEASES = ("3006.30", "3007.17", "3008.7")

# Release and the protocol version that its minion speaks.
OLD_RELEASES = {"3004": 0, "3005.5": 2, "3006.9": 2}

# One from before session keys, and one whose bus takes events with no length ahead.
OLD_MASTERS = ("3006.9", "3006.23")


@functools.cache
def program(release, name):
    found = run(REPOSITORY / "tests/interop/install", "--find", release, check=False)
    if found.returncode != 0:
        pytest.fail(f"Salt {found.stderr.strip()}", pytrace=False)
    return Path(found.stdout.strip()) / "bin" / name


def slow_unless(quick):
    return () if quick else pytest.mark.slow


def each_release(*quick):
    """Run a test with every current release; all but those named only under --full."""
    cases = [pytest.param(release, marks=slow_unless(release in quick)) for release in RELEASES]
    return pytest.mark.parametrize("release", cases)
