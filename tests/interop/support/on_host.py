"""Salt and saltgate on a `DebianHost`."""

import json
from pathlib import Path

from support.releases import program

RELEASE = "3008.7"


def salt_folders():
    """What a host must share to run Salt."""
    python = program(RELEASE, "python")
    return {python.parents[1], python.resolve().parents[1]} - {Path("/usr")}


def sign_in(host, seed):
    """Sign three minions in. The seed decides their ids and keys."""
    fleet = ("--minions", 3, "--seed", seed, "--timeout", 60)
    done = host.run("loadgen", "--target", "127.0.0.1:4506", "--json", *fleet, check=False)
    assert done.returncode == 0, done.stderr + host.journal()
    assert json.loads(done.stdout)["signed_in"] == 3


def start_service(host, name, *arguments):
    command = " ".join([str(program(RELEASE, name)), *arguments])
    unit = f"[Service]\nExecStart={command}\nStandardOutput=file:/srv/{name}.out\n"
    host.write(f"/etc/systemd/system/{name}.service", unit)
    host.systemctl("start", name)


def start_salt(host, name, **settings):
    # The core grains take seconds to gather.
    settings["disable_grains"] = ["core", "disks", "zfs"]
    host.write(f"/etc/salt/{name}", json.dumps(settings))
    start_service(host, f"salt-{name}")


def is_answering(host):
    done = host.run("saltgate", "status", "--json", check=False)
    return done.returncode == 0 and json.loads(done.stdout)["master"]["passing"] is None


def answers_ping(host):
    ping = (program(RELEASE, "salt"), "web1", "test.ping", "--out=json", "--timeout=3")
    return '"web1": true' in host.run(*ping, check=False).stdout
