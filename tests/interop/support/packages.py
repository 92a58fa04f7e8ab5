"""Where `tests/bin/install-package` put a system package's programs."""

import functools
from pathlib import Path

import pytest

from support.process import REPOSITORY, run


@functools.cache
def package_folder(name):
    found = run(REPOSITORY / "tests/bin/install-package", "--find", name, check=False)
    if found.returncode != 0:
        pytest.fail(found.stderr, pytrace=False)
    return Path(found.stdout.strip())
