#!/usr/bin/env python3
"""A throw-away PostgreSQL on loopback, for tests and benchmarks.

It prints one line of JSON that says how to connect. Then it obeys the lines `stop`, `crash` and
`start`, and answers each with `ok`. With `--standby` a second server follows the first, without
holding up its commits, until the line `promote`. When its input ends, as it does when its
parent dies, it stops the servers and removes all its files.
"""

import argparse
import contextlib
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PATIENCE = 120
# Owns its databases and has no other right, as in production.
USER = "saltgate"


def find_programs() -> Path:
    installer = Path(__file__).with_name("install-package")
    found = subprocess.run([installer, "--find", "postgresql"], stdout=subprocess.PIPE, text=True)
    if found.returncode:
        sys.exit(1)
    return Path(found.stdout.strip())


class Server:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.data = folder, folder / "data"
        self.programs = find_programs()
        self.password = secrets.token_hex(12)
        self.process: subprocess.Popen[bytes] | None = None
        # Bound but not listening, it keeps the port from others while the server is down.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self.log = (folder / "log").open("ab")
        self.spawning: dict[str, Any] = {
            "cwd": folder,
            "env": {"PATH": os.defpath, "LC_ALL": "C"},
            "stdin": subprocess.DEVNULL,
            "stdout": self.log,
            "stderr": self.log,
        }
        self.settings = [
            f"port={self.port}",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "jit=off",
        ]
        if not options.durable:
            self.settings += ["fsync=off", "full_page_writes=off", "max_connections=300"]
        (folder / "password").write_text(self.password)
        if options.tls:
            for source, setting in zip(options.tls, ["ssl_cert_file", "ssl_key_file"], strict=True):
                shutil.copyfile(source, folder / setting)
                (folder / setting).chmod(0o600)
                self.settings += ["ssl=on", f"{setting}={folder / setting}"]
        self.settings += options.set
        if os.geteuid() == 0:
            self.hand_to_nobody()

    def hand_to_nobody(self) -> None:
        """PostgreSQL refuses to run as root."""
        nobody = pwd.getpwnam("nobody")
        for path in [self.folder, *self.folder.iterdir()]:
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        self.spawning |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        # Programs that were unpacked in root's home are out of that user's reach.
        if subprocess.run(["test", "-x", self.programs / "initdb"], **self.spawning).returncode:
            self.programs = shutil.copytree(self.programs, self.folder / "bin", symlinks=True)

    def fail(self, what: str) -> None:
        sys.exit(f"PostgreSQL {what}:\n{(self.folder / 'log').read_text()[-4000:]}")

    def create(self) -> None:
        flags = ["--no-sync", "--encoding=UTF8", "--username=postgres", "--auth=scram-sha-256"]
        initdb = [str(self.programs / "initdb"), *flags, "--pwfile=password", str(self.data)]
        if subprocess.run(initdb, **self.spawning).returncode:
            self.fail("made no cluster")
        self.start()
        admin = f"postgres://postgres:{self.password}@127.0.0.1:{self.port}/postgres"
        role = f"CREATE ROLE {USER} LOGIN PASSWORD '{self.password}'"
        psql = [str(self.programs / "psql"), "-X", "-c", role, admin]
        if subprocess.run(psql, **self.spawning).returncode:
            self.fail("made no user")

    def follow(self, primary: "Server") -> None:
        source = f"postgres://postgres:{primary.password}@127.0.0.1:{primary.port}/postgres"
        copy = [str(self.programs / "pg_basebackup"), "-NRc", "fast", "-d", source]
        if subprocess.run([*copy, "-D", str(self.data)], **self.spawning).returncode:
            self.fail("made no standby")
        self.start()

    def promote(self) -> None:
        promote = [str(self.programs / "pg_ctl"), "promote", "-D", str(self.data)]
        if subprocess.run(promote, **self.spawning).returncode:
            self.fail("was not promoted")

    def start(self) -> None:
        if self.process:
            return
        command = [str(self.programs / "postgres"), "-D", str(self.data)]
        command += [f"--{setting}" for setting in self.settings]
        self.process = subprocess.Popen(command, **self.spawning)
        deadline = time.monotonic() + PATIENCE
        while not self.is_ready(self.process.pid):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.fail("did not start")
            time.sleep(0.01)

    def is_ready(self, pid: int) -> bool:
        try:
            words = (self.data / "postmaster.pid").read_text().split()
        except FileNotFoundError:
            return False
        return words[:1] + words[-1:] == [str(pid), "ready"]

    def stop(self, how: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(how)
            self.process.wait(PATIENCE)
            self.process = None


def serve(server: Server, standby: Server | None = None) -> None:
    server.create()
    if standby:
        standby.follow(server)
    facts = {
        "port": server.port,
        "standby_port": standby and standby.port,
        "user": USER,
        "password": server.password,
        "programs": str(server.programs),
        "folder": str(server.folder),
    }
    print(json.dumps(facts), flush=True)
    for line in sys.stdin:
        match line.strip():
            case "start":
                server.start()
            case "stop":
                server.stop(signal.SIGINT)
            case "crash":
                # The immediate mode: no checkpoint, so the next start replays the log.
                server.stop(signal.SIGQUIT)
            case "promote" if standby:
                standby.promote()
            case other:
                sys.exit(f"unknown command: {other}")
        print("ok", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--durable", action="store_true", help="sync to disk, as by default")
    parser.add_argument("--standby", action="store_true", help="add a streaming standby")
    parser.add_argument("--tls", nargs=2, metavar=("CERT", "KEY"), help="offer TLS too")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    options = parser.parse_args()
    # A signal to the parent's whole group must leave this process to clean up.
    if os.getpgrp() != os.getpid():
        os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as stack:
        servers = []
        for _ in range(2 if options.standby else 1):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-postgres-"))
            servers.append(Server(Path(folder), options))
            stack.callback(servers[-1].stop, signal.SIGQUIT)
        serve(*servers)


if __name__ == "__main__":
    main()
