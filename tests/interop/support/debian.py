"""The Debian package, and a clean Debian host that runs systemd in namespaces of its own."""

import os
import shutil
import signal
import uuid
from pathlib import Path

import pytest

from support.gate import BINARY
from support.process import PATIENCE, REPOSITORY, Daemon, run

# `SALTGATE_TEST_BINARIES=target/release` tries the package as it ships.
BINARIES = REPOSITORY / os.environ.get("SALTGATE_TEST_BINARIES", BINARY.parent)
BOOTSTRAP_TIME = 1200
COMPILE_TIME = 3600

# nspawn gets a cgroup, a first process and a /run of its own, so it meets no host's systemd.
BOOT = """
echo $$ >"$1/cgroup.procs"
shift
exec unshare --cgroup --mount-proc --pid --kill-child sh -ec '
    mount -t tmpfs none /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup
    mount -t tmpfs none /run
    systemd-nspawn --boot --private-network --register=no --keep-unit --link-journal=no \
        --volatile=overlay --resolv-conf=off --timezone=off --machine=saltgate-test "$@" \
        systemd.show_status=no' sh "$@"
"""


def build_package(folder, *flags):
    command = (REPOSITORY / "packaging/build-deb", "--binaries", BINARIES, "--output", folder)
    return Path(run(*command, "--compression", "none", *flags).stdout.strip())


def need(**packages):
    """Install the Debian package of each program that is missing."""
    missing = [package for name, package in packages.items() if not shutil.which(name)]
    if not missing:
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        pytest.fail(f"install {' and '.join(missing)}, or run as root on Debian", pytrace=False)
    # Tests that run side by side take turns.
    apt = ("flock", "/run/lock/saltgate-tests-apt", "apt-get", "-qq")
    run(*apt, "update", timeout=BOOTSTRAP_TIME)
    run(*apt, "install", "-y", "--no-install-recommends", *missing, timeout=BOOTSTRAP_TIME)


def clean_root():
    script = REPOSITORY / "tests/interop/release/debian-root"
    return Path(run(script, timeout=BOOTSTRAP_TIME).stdout.strip())


class DebianHost(Daemon):
    """It has only loopback, and writes only to memory. `shared` folders keep their paths inside."""

    def __init__(self, folder, *shared):
        super().__init__(folder / "console")
        self.shared, self.cgroup, self.init = shared, None, None

    def boot(self):
        clean = clean_root()
        mounts = run("findmnt", "-nt", "cgroup2", "-o", "TARGET", check=False).stdout.split()
        if not mounts:
            pytest.fail("booting systemd needs cgroup2 to be mounted", pytrace=False)
        ours = Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
        self.cgroup = Path(mounts[0], ours, f"saltgate-test-{uuid.uuid4()}")
        self.cgroup.mkdir()
        binds = [f"--bind-ro={folder}" for folder in self.shared]
        self.spawn("sh", "-ec", BOOT, "sh", self.cgroup, f"--directory={clean}", *binds)
        processes = self.cgroup / "payload/init.scope/cgroup.procs"
        self.init = self.wait_until(
            "systemd", lambda: processes.exists() and processes.read_text().split()
        )[0]
        self.wait_until("the boot", lambda: self.state("multi-user.target") == "active")
        # What is shared may be under it, and is for every user.
        self.path("/root").chmod(0o755)
        self.write("/etc/hosts", f"127.0.0.1 localhost {os.uname().nodename}\n")
        return self

    def run(self, *command, **options):
        clean = ("env", "-i", "PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8", "HOME=/root")
        return run("nsenter", f"--target={self.init}", "--all", *clean, *command, **options)

    def path(self, path):
        return Path(f"/proc/{self.init}/root{path}")

    def write(self, path, text, mode=0o644):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)

    def systemctl(self, *words):
        done = self.run("systemctl", *words, check=False)
        assert done.returncode == 0, done.stderr + self.journal()

    def show(self, unit, name):
        return self.run("systemctl", "show", "-P", name, unit, check=False).stdout.strip()

    def state(self, unit):
        return self.show(unit, "ActiveState")

    def journal(self):
        return self.run("journalctl", "--no-pager", "--lines=60").stdout

    def wait_until(self, what, condition):
        try:
            return super().wait_until(what, condition)
        except AssertionError as failure:
            if self.init:
                failure.add_note(self.journal())
            raise

    def stop(self):
        if self.init and self.process.poll() is None:
            # Its namespace's other processes end with it, and then nspawn does.
            os.kill(int(self.init), signal.SIGKILL)
            self.process.wait(PATIENCE)
        super().stop()
        if self.cgroup:
            run("find", self.cgroup, "-type", "d", "-delete")
