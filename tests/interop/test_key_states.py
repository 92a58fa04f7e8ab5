"""Run the table of key-state cases against saltgate and against salt-master."""

import functools
import os
import re
import time

import pytest

from key_state_cases import AUTOREJECT, AUTOSIGN, CASES, GRAINS, PROFILES
from support.client import SILENCE, Connection, SignIn
from support.gate import Saltgate
from support.keys import PKCS1, private_key, public_pem
from support.master import SaltMaster
from support.process import PATIENCE, REPOSITORY
from support.releases import RELEASES, slow_unless

BITS = {"weak": 1024, "large": 4096}


def key_behind(name):
    family = name.split()[0]
    return private_key(family, BITS.get(family, 2048))


@functools.cache
def key_texts():
    """Every text that a case can store or offer. A name's first word says which key it is."""
    texts = {name: public_pem(key_behind(name)).strip() for name in ("A", "B", "C", *BITS)}
    return texts | {
        "A crlf": texts["A"].replace("\n", "\r\n") + "\r\n",
        "A newline": texts["A"] + "\n",
        "A pkcs1": public_pem(key_behind("A"), PKCS1),
        "truncated": texts["A"][:200],
        "junk": "not a key",
        "empty": "",
    }


def key_named_by(text):
    names = [name for name, known in key_texts().items() if known.split() == text.split()]
    return names[0].split()[0] if names else text


class Bench:
    """Holds one running server, and replaces it when a case needs another."""

    def __init__(self, folders):
        self.folders = folders
        self.server = self.running = None

    def write_rules(self, root):
        """Salt looks for these files under its `root_dir`, so each server gets its own."""
        (root / "grains").mkdir()
        self.files = {name: root / name for name in ("autosign", "autoreject")}
        self.files |= {name: root / "grains" / name for name in GRAINS}
        for name, text in {"autosign": AUTOSIGN, "autoreject": AUTOREJECT, **GRAINS}.items():
            self.files[name].write_text(text)
        return {
            "autosign_file": str(root / "autosign"),
            "autoreject_file": str(root / "autoreject"),
            "autosign_grains_dir": str(root / "grains"),
        }

    def start(self, kind, profile):
        self.stop()
        root = self.folders.mktemp("server")
        settings = self.write_rules(root) | PROFILES[profile]
        if kind == "saltgate":
            self.server = Saltgate(root)
            self.server.start(**settings)
        else:
            settings["max_minions"] = settings.pop("max_accepted_keys", 0)
            self.server = SaltMaster(root, kind, **settings)
            self.server.start()
        self.running = (kind, profile)

    def stop(self):
        if self.server:
            self.server.stop()
        self.server = self.running = None

    def prepare(self, kind, case):
        if self.running != (kind, case.profile):
            self.start(kind, case.profile)
        keys = self.server.keys
        keys.clear()
        for state, name in case.stored.items():
            keys.put(state, case.id, key_texts()[name])
        if case.neighbour:
            keys.put("accepted", "neighbour", key_texts()["C"])
        for name, path in self.files.items():
            path.chmod(case.modes.get(name, 0o644))
        return self.server


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory)
    yield bench
    bench.stop()


def leave_ticket(server, case):
    ticket = server.pki_dir / "minions_autosign" / case.id
    ticket.parent.mkdir(exist_ok=True)
    ticket.touch()
    os.utime(ticket, (time.time() - case.ticket * 60,) * 2)
    return ticket


def runs():
    for kind in ("saltgate", *RELEASES):
        for case in sorted(CASES, key=lambda case: case.profile):
            # Silence has to be waited out, and leaves a master that must be replaced.
            quick = kind in ("saltgate", RELEASES[0]) and case.result_for(kind).reply != SILENCE
            yield pytest.param(kind, case, id=f"{kind}-{case.name}", marks=slow_unless(quick))


@pytest.mark.parametrize(("kind", "case"), list(runs()))
def test_key_state(bench, kind, case):
    server = bench.prepare(kind, case)
    ticket = None if case.ticket is None else leave_ticket(server, case)
    expected = case.result_for(kind)
    fields = {"pub": key_texts()[case.offer], **case.fields}
    request = SignIn(server.public_pem(), case.id, key_behind(case.offer), **fields)
    if case.message is not None:
        request.message = case.message

    with Connection(server.port) as connection:
        reply = request.send(connection, 5 if expected.reply == SILENCE else PATIENCE)
    if reply == SILENCE:
        bench.stop()

    listing = {entry: key_named_by(text) for entry, text in server.keys.listing().items()}
    wanted = {(state, case.id): name for state, name in expected.keys.items()}
    if case.neighbour:
        wanted["accepted", "neighbour"] = "C"
    assert (reply, listing) == (expected.reply, wanted)
    assert not (ticket and ticket.exists())


def test_the_manual_lists_exactly_the_differences_in_the_table():
    page = (REPOSITORY / "docs/compatibility.md").read_text()
    section = page.split("\n## Differences in sign-in\n")[1].split("\n## ")[0]
    headings = set(re.findall(r"^### (.+)$", section, re.MULTILINE))
    assert headings == {case.salt.heading for case in CASES if case.salt}
