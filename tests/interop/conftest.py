"""Fixtures that give each test its own folders and stop whatever it started."""

import contextlib
import os

import pytest

pytest.register_assert_rewrite("support")

from support.gate import Saltgate  # noqa: E402
from support.master import SaltMaster  # noqa: E402
from support.minion import Minion  # noqa: E402


def pytest_configure():
    # Both servers ignore rule files that the group can write.
    os.umask(0o022)


@pytest.fixture
def owned():
    """Register a daemon to be stopped when the test ends."""
    with contextlib.ExitStack() as stack:

        def own(daemon):
            stack.callback(daemon.stop)
            return daemon

        yield own


@pytest.fixture
def gate(owned, tmp_path):
    return owned(Saltgate(tmp_path / "gate"))


@pytest.fixture
def make_master(owned, tmp_path_factory):
    return lambda *args, **settings: owned(
        SaltMaster(tmp_path_factory.mktemp("master"), *args, **settings)
    )


@pytest.fixture
def make_minion(owned, tmp_path_factory):
    return lambda *args, **settings: owned(
        Minion(tmp_path_factory.mktemp("minion"), *args, **settings)
    )
