"""Hosts in network namespaces, which have no name and vanish with their last process."""

import os
import subprocess
from pathlib import Path

import pytest

from support.packages import package_folder
from support.process import PATIENCE, Daemon, run

# Anyone else becomes root in a user namespace, which all of a test's hosts share.
IS_ROOT = os.geteuid() == 0


class Host:
    """A new, empty network namespace. Give `beside` for one that can be linked to another."""

    def __init__(self, beside=None):
        if beside:
            unshare = beside.command("unshare", "--net")
        else:
            unshare = ["unshare", "--net", *([] if IS_ROOT else ["--map-root-user"])]
        # It speaks once it is in the namespace, and ends when its input does.
        self.holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (said := self.holder.stdout.readline()) != "\n":
            self.stop()
            remedy = "run this as root, or allow user namespaces"
            pytest.fail(f"cannot make a network namespace; {remedy}: {said}", pytrace=False)
        theirs, ours = (Path(f"/proc/{p}/ns/net").readlink() for p in (self.holder.pid, "self"))
        assert theirs != ours
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words):
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        folders = [package_folder("nftables"), package_folder("iproute2"), os.environ["PATH"]]
        path = "PATH=" + os.pathsep.join(map(str, folders))
        return ["nsenter", f"--target={self.holder.pid}", "--net", *user, "env", path, *words]

    def run(self, *words, **options):
        return run(*self.command(*words), **options)

    def start(self, log_path, *words):
        daemon = Daemon(log_path)
        daemon.spawn(*self.command(*words))
        return daemon

    def link(self, other, number):
        """Join `other` to this host as 10.N.0.2 and fd00:N::2. Its gateway, this host, is .1."""
        name = f"link{number}"
        peer = ["peer", "name", name, "netns", other.holder.pid]
        self.run("ip", "link", "add", name, "type", "veth", *peer)
        for host, last in ((self, 1), (other, 2)):
            host.run("ip", "address", "add", f"10.{number}.0.{last}/24", "dev", name)
            host.run("ip", "address", "add", f"fd00:{number}::{last}/64", "dev", name, "nodad")
            host.run("ip", "link", "set", name, "up")
        for gateway in (f"10.{number}.0.1", f"fd00:{number}::1"):
            other.run("ip", "route", "add", "default", "via", gateway)

    def stop(self):
        self.holder.communicate(timeout=PATIENCE)
