import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def prometheus_folder() -> Path:
    """The folder that holds prometheus and promtool."""
    install = Path(__file__).with_name("install")
    found = subprocess.run([install, "--find"], capture_output=True, text=True, check=False)
    if found.returncode != 0:
        pytest.fail(found.stderr, pytrace=False)
    return Path(found.stdout.strip())
