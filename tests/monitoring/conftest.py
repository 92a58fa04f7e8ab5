import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def prometheus_folder() -> Path:
    """The folder that holds prometheus and promtool."""
    install = Path(__file__).parent.with_name("bin") / "install-package"
    command = [str(install), "--find", "prometheus"]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    if found.returncode != 0:
        pytest.fail(found.stderr, pytrace=False)
    return Path(found.stdout.strip())
