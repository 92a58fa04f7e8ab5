"""Both ways of installing, and the library, work away from the checkout."""

import json
import os
import re

import pytest

from support.process import REPOSITORY, Daemon, run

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
    crates = {
        folder.name.rpartition("-")[0]: folder
        for folder in tmp_path.glob("saltgate-[a-z]*")
        if folder != loadgen
    }

    def patch(name, folder):
        return "--config", f"patch.crates-io.{name}.path={json.dumps(str(folder))}"

    root = tmp_path / "root"
    patches = [word for name, folder in crates.items() for word in patch(name, folder)]
    install = ("install", "--root", root, *patches)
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


HOST_MANIFEST = """
[package]
name = "host"
edition = "2024"

[dependencies]
saltgate = {{ git = "{url}", rev = "{revision}", default-features = false }}
tokio = {{ version = "1", features = ["macros", "rt"] }}

[profile.dev]
debug = false
package.aws-lc-sys.opt-level = 2
"""

HOST_SOURCE = """
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let state = std::env::args().nth(1).ok_or("no state folder")?;
    let gate = saltgate::Gate::builder(state).auto_accept(true).build().await?;
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    println!("port {}.", listener.local_addr()?.port());
    let handler = |request: saltgate::Request| async move {
        println!("{} sent {}", request.id(), request.command());
        request.reply(b"\\x80").await.ok()
    };
    Ok(gate.serve(listener, handler).await?)
}
"""


def test_a_crate_outside_the_checkout_signs_a_minion_in(cargo, owned, make_minion, tmp_path):
    revision = run("git", "rev-parse", "HEAD", cwd=REPOSITORY).stdout.strip()
    manifest = HOST_MANIFEST.format(url=REPOSITORY.as_uri(), revision=revision)
    (tmp_path / "Cargo.toml").write_text(manifest)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/main.rs").write_text(HOST_SOURCE)
    target = cargo("build", cwd=tmp_path)

    host = owned(Daemon(tmp_path / "log"))
    host.spawn(target / "debug/host", tmp_path / "state")
    found = host.wait_until("its port", lambda: re.search(r"port (\d+)\.", host.log()))
    host.host, host.port = "127.0.0.1", int(found[1])
    # It sends this only once it has checked the sign-in's reply.
    make_minion("3008.7", host).start()
    host.wait_for_log("web1 sent _pillar")
