"""Both ways of installing give binaries that work away from the checkout."""

import json
import os

import pytest

from support.process import REPOSITORY, run

pytestmark = pytest.mark.slow

BUILD_TIME = 1800
FLEET = 10_000


@pytest.fixture(scope="module")
def cargo():
    # The project's own target folder, so that the dependencies are not built again.
    target = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")

    def cargo(*arguments, cwd):
        environment = os.environ | {"CARGO_TARGET_DIR": str(target)}
        run("cargo", *arguments, cwd=cwd, env=environment, timeout=BUILD_TIME)
        return target

    return cargo


def assert_signs_a_fleet_in(root):
    # Nothing but the install is on PATH, so no other saltgate can stand in.
    environment = {"PATH": str(root / "bin")}
    command = (root / "bin/loadgen", "--minions", FLEET, "--json")
    done = run(*command, cwd=root, env=environment, timeout=600)
    assert json.loads(done.stdout)["signed_in"] == FLEET


def test_install_from_packaged_crates(cargo, tmp_path):
    target = cargo("package", "--workspace", "--no-verify", "--allow-dirty", cwd=REPOSITORY)
    for crate in (target / "package").glob("*.crate"):
        run("tar", "-xf", crate, "-C", tmp_path)
    (saltgate,) = tmp_path.glob("saltgate-[0-9]*")
    (loadgen,) = tmp_path.glob("*loadgen-[0-9]*")
    (lanes,) = tmp_path.glob("saltgate-lanes-[0-9]*")

    def patch(name, folder):
        return "--config", f"patch.crates-io.{name}.path={json.dumps(str(folder))}"

    root = tmp_path / "root"
    install = ("install", "--root", root, *patch("saltgate-lanes", lanes))
    cargo(*install, "--path", saltgate, cwd=tmp_path)
    cargo(*install, "--path", loadgen, *patch("saltgate", saltgate), cwd=tmp_path)
    assert_signs_a_fleet_in(root)


def test_install_from_git(cargo, tmp_path):
    manifests = run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=REPOSITORY)
    packages = [
        package["name"]
        for package in json.loads(manifests.stdout)["packages"]
        if any("bin" in target["kind"] for target in package["targets"])
    ]

    root = tmp_path / "root"
    cargo("install", "--root", root, "--git", REPOSITORY.as_uri(), *packages, cwd=tmp_path)
    assert_signs_a_fleet_in(root)
