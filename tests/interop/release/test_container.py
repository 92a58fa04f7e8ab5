"""The container files, as far as they can be checked without an engine."""

import json
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.process import REPOSITORY, run

# They need linters that a user may lack. CI runs them all the same.
pytestmark = pytest.mark.slow

PACKAGING = REPOSITORY / "packaging"


def tool(name):
    return run(REPOSITORY / "tests/bin/install-tool", name).stdout.strip()


def test_the_containerfile_passes_its_linter():
    done = run(tool("dockerfile-utils"), "lint", PACKAGING / "Containerfile")
    assert done.stdout + done.stderr == ""


def test_compose_takes_the_file_and_the_nodes_get_what_their_settings_name():
    done = run(tool("docker-compose"), "-f", PACKAGING / "compose.yaml", "config", "--format=json")
    assert done.stderr == ""
    project = json.loads(done.stdout)
    settings = tomllib.loads(Path(project["configs"]["settings"]["file"]).read_text())
    store = urlsplit(settings["store"])
    database = project["services"].pop(store.hostname)
    assert database["environment"]["POSTGRES_USER"] == store.username == store.path[1:]
    assert "ports" not in database
    assert all(project["networks"][name]["internal"] for name in database["networks"])

    nodes = project["services"].values()
    assert len({node["volumes"][0]["source"] for node in nodes}) == 2
    for node in nodes:
        assert Path(node["build"]["context"], node["build"]["dockerfile"]).exists()
        assert set(database["networks"]) < set(node["networks"])
        assert {secret["target"] for secret in node["secrets"]} == {
            settings["store_password_file"],
            "/var/lib/saltgate/master.pem",
        }
