#!/usr/bin/env python3
"""A real salt-master, three real minions and saltgate, all on loopback. See docs/tutorial.md.

- playground.py start              install Salt, build saltgate, and start everything
- playground.py salt ARGS          run `salt` on that master
- playground.py saltgate ARGS      run `saltgate` for that master
- playground.py storm with         many simulated minions sign in through saltgate
- playground.py storm without      the same minions sign in at the master itself
- playground.py stop               stop everything, and remove its files
"""

import contextlib
import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
FOLDER = Path(os.environ.get("PLAYGROUND_FOLDER", Path.home() / ".cache/saltgate-playground"))
BINARIES = Path(os.environ.get("PLAYGROUND_BINARIES", REPOSITORY / "target/release"))
SIMULATED = int(os.environ.get("PLAYGROUND_MINIONS", "5000"))
RELEASE, LOOPBACK = "3006.30", "127.0.0.1"
MINIONS = ["web1", "web2", "web3"]
STORM_SECONDS, PATIENCE_SECONDS = 30, 120


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def salt_program(name: str) -> Path:
    return Path(output_of(REPOSITORY / "tests/interop/install", RELEASE).strip(), "bin", name)


def saltgate(*words: object) -> list[str]:
    where = ("--salt-config", FOLDER, "--config", FOLDER / "saltgate.toml")
    return [str(word) for word in (BINARIES / "saltgate", *words, *where)]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def write_settings(file: Path, **settings: object) -> None:
    """All of Salt's files stay in the folder of its settings. JSON is YAML."""
    file.parent.mkdir(mode=0o700, parents=True)
    folders = {"root_dir": "", "pki_dir": "pki", "cachedir": "cache", "sock_dir": "s"}
    own: dict[str, object] = {name: str(file.parent / end) for name, end in folders.items()}
    # These grains take seconds to gather.
    own |= {"user": getpass.getuser(), "disable_grains": ["core", "disks", "zfs"]}
    file.write_text(json.dumps(own | settings))


def launch(name: str, *command: object) -> None:
    with (FOLDER / f"{name}.log").open("w") as log:
        words = [str(word) for word in command]
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    (FOLDER / f"{name}.group").write_text(str(process.pid))


def ping(seconds: int) -> int:
    """Says how many real minions answer."""
    words = ("-c", str(FOLDER), "-L", ",".join(MINIONS), "test.ping", "--out=txt", f"-t{seconds}")
    try:
        done = subprocess.run([salt_program("salt"), *words], capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").count(b": True")
    return done.stdout.count(b": True")


def fleet(port: int, *flags: object) -> list[str]:
    size = ("--minions", SIMULATED, "--seed", 1, "--master-pub", FOLDER / "pki/master.pub")
    words = (BINARIES / "loadgen", "--target", f"{LOOPBACK}:{port}", "--json", *size, *flags)
    return [str(word) for word in words]


def start() -> None:
    if FOLDER.exists():
        sys.exit(f"{FOLDER} is in use. First run: {sys.argv[0]} stop")
    print("Installing Salt and building saltgate. The first time, this takes about ten minutes.")
    salt_master, salt_minion = salt_program("salt-master"), salt_program("salt-minion")
    if "PLAYGROUND_BINARIES" not in os.environ:
        build = ["cargo", "build", "--release", "--workspace", "--target-dir", "target"]
        subprocess.run(build, cwd=REPOSITORY, check=True)

    print("Starting a salt-master, saltgate in front of it, and three minions.", flush=True)
    front, back, jobs = free_ports(3)
    ports = {"interface": LOOPBACK, "ret_port": front, "publish_port": jobs}
    # The events of one storm would still be going out during the next.
    write_settings(FOLDER / "master", **ports, id="play", auto_accept=True, auth_events=False)
    (FOLDER / "ports").write_text(json.dumps({"with": front, "without": back}))
    (FOLDER / "saltgate.toml").touch(0o600)
    output_of(*saltgate("salt-setup", "--master-port", back, "-y"))
    launch("master", salt_master, "-c", FOLDER)
    launch("saltgate", *saltgate("serve"))
    for name in MINIONS:
        way = {"master": LOOPBACK, "master_port": front, "acceptance_wait_time": 1}
        write_settings(FOLDER / name / "minion", id=name, **way)
        launch(name, salt_minion, "-c", FOLDER / name)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while ping(5) < len(MINIONS):
        if time.monotonic() > deadline:
            sys.exit(f"The minions do not answer. The logs are in {FOLDER}.")

    print(f"Accepting the keys of {SIMULATED:,} simulated minions.", flush=True)
    output_of(*fleet(front))
    print("Ready.")


def storm(way: str) -> None:
    port = json.loads((FOLDER / "ports").read_text())[way]
    print(f"{SIMULATED:,} minions sign in at once, for {STORM_SECONDS} s at most.", flush=True)
    flags = ("--scenario", "rotation", "--enrolled", "--retry", "salt", "--announce")
    command, pipe = fleet(port, *flags, "--timeout", STORM_SECONDS), subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as load:
        # loadgen says when its minions are made.
        assert load.stderr is not None
        load.stderr.readline()
        began = time.monotonic()
        answers, seconds = ping(STORM_SECONDS), time.monotonic() - began
        report = json.loads(load.communicate()[0])
    label = f"{way.capitalize()} saltgate"
    print(f"{label}: {report['signed_in']:,} of {SIMULATED:,} minions signed in", end="")
    print(f" after {report['seconds']:.0f} s.")
    print(f"{label}: {answers} of {len(MINIONS)} real minions answered a job in {seconds:.0f} s.")


def stop() -> None:
    for file in FOLDER.glob("*.group"):
        group = int(file.read_text())
        with contextlib.suppress(OSError):
            # After a reboot, the number may be another program's.
            if bytes(FOLDER) in Path(f"/proc/{group}/cmdline").read_bytes():
                os.killpg(group, signal.SIGKILL)
    if (FOLDER / "ports").exists():
        shutil.rmtree(FOLDER)
    print("Stopped.")


def main() -> None:
    match sys.argv[1:]:
        case ["start"]:
            start()
        case ["stop"]:
            stop()
        case ["salt" | "saltgate" | "storm", *_] if not FOLDER.exists():
            sys.exit(f"First run: {sys.argv[0]} start")
        case ["storm", "with" | "without" as way]:
            storm(way)
        case ["salt", *words]:
            sys.exit(subprocess.call([salt_program("salt"), "-c", FOLDER, *words]))
        case ["saltgate", *words]:
            sys.exit(subprocess.call(saltgate(*words)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
