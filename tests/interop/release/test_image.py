"""The container, built and run by podman on a local base."""

import socket
from pathlib import Path

import pytest

from support.debian import BOOTSTRAP_TIME, build_package, clean_root, need
from support.gate import Saltgate, toml
from support.on_host import RELEASE
from support.process import REPOSITORY, free_port, run

pytestmark = pytest.mark.slow

# podman's own limits are above what some hosts allow.
LIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096")
# As compose.yaml confines a node.
CONFINED = ("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    """The command, with a store of its own that holds the image `saltgate`."""
    need(podman="podman", runc="runc")
    store, context = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("context")
    # podman refuses a long path here.
    running = Path(run("mktemp", "--directory", "/run/saltgate-test.XXXXXX").stdout.strip())
    places = (f"--root={store}", f"--runroot={running}/run", f"--tmpdir={running}/tmp")
    engine = ("--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none")
    command = ("podman", *places, *engine)
    try:
        pipe = 'tar --create --directory "$0" . | "$@" import - localhost/base'
        run("sh", "-c", pipe, clean_root(), *command, timeout=BOOTSTRAP_TIME)
        arguments = {
            "BUILD_IMAGE": "localhost/base",
            "BASE_IMAGE": "localhost/base",
            "PACKAGE": build_package(context).name,
        }
        run(
            *(*command, "build", "--format=docker", "--pull=never", "--network=none", *LIMITS),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *("--file", REPOSITORY / "packaging/Containerfile", "--tag=saltgate", context),
            timeout=BOOTSTRAP_TIME,
        )
        yield command
    finally:
        run(*command, "rm", "--all", "--force", "--time=0", check=False)
        run(*command, "rmi", "--all", "--force", check=False)
        run("umount", store / "overlay", check=False)
        run("rm", "-rf", running, context)


class Container(Saltgate):
    """The image's own command, on the host's loopback, with its state in a volume."""

    def __init__(self, root, podman):
        super().__init__(root)
        self.podman, self.host, self.port = podman, "127.0.0.1", free_port()
        self.publisher = socket.create_server((self.host, 0))
        self.publish_port = self.publisher.getsockname()[1]
        listen = f"{self.host}:{self.port}"
        self.config.write_text(toml({"listen": listen, "publish_port": self.publish_port}))

    def start(self):
        self.spawn(
            *(*self.podman, "run", "--rm", "--name=gate", "--network=host", *LIMITS, *CONFINED),
            "--volume=state:/var/lib/saltgate",
            f"--volume={self.config}:/etc/saltgate/saltgate.toml:ro",
            "saltgate",
        )
        check = (*self.podman, "healthcheck", "run", "gate")
        self.wait_until("health", lambda: run(*check, check=False).returncode == 0)
        return self

    def inside(self, *command):
        return run(*self.podman, "exec", "gate", *command).stdout

    def public_pem(self):
        return self.inside("cat", "/var/lib/saltgate/master.pub")


def test_a_real_minion_signs_in_and_its_key_outlives_the_container(
    owned, tmp_path, podman, make_minion
):
    gate = owned(Container(tmp_path / "gate", podman)).start()
    assert "Uid:\t4506\t" in gate.inside("cat", "/proc/1/status")
    minion = make_minion(RELEASE, gate).start()
    gate.wait_until("a pending key", lambda: "web1" in gate.inside("saltgate", "key", "-l", "pre"))
    assert not gate.publish_port_dialled()
    gate.inside("saltgate", "key", "-a", "web1", "-y")
    minion.assert_signs_in(gate)

    run(*podman, "stop", "--time=60", "gate")
    assert gate.process.wait(60) == 0
    gate.start()
    minion.restart(gate)
    minion.assert_signs_in(gate)
