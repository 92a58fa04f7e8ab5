"""What a sign-in must answer and leave on disk, for Salt and saltgate alike.

A case states saltgate's result. Salt must give the same one, unless `salt` says what
it gives instead and under which heading docs/compatibility.md explains why.
"""

import os
from dataclasses import dataclass, field

from support.client import ABSENT, SILENCE

# Ids choose their rule: both servers hold these files in every profile.
AUTOSIGN = "# plain1\n\n  sign*  \nboth1\n"
AUTOREJECT = "reject*\nboth1\n"
GRAINS = {"uuid": "# secret\n  abc-123  \n\n", "serial": "42\nNone\n"}

# Settings that need a restart. Salt is given `max_accepted_keys` as `max_minions`.
PROFILES = {
    "manual": {"minimum_auth_version": 0},
    "auto": {"auto_accept": True},
    "capped": {"auto_accept": True, "max_accepted_keys": 1},
    "open": {"open_mode": True},
    "permissive": {"permissive_pki_access": True},
}

ALL = ("3006.30", "3007.17", "3008.7")
BEFORE_3008 = ALL[:2]


@dataclass
class Result:
    reply: str
    # The id's files afterwards: state to the name of a key text.
    keys: dict


def gives(reply, **keys):
    return Result(reply, keys)


@dataclass
class Differs:
    heading: str
    # One result, or one for each release that differs.
    result: Result | dict

    def result_of(self, release):
        return self.result.get(release) if isinstance(self.result, dict) else self.result


@dataclass
class Case:
    name: str
    result: Result
    salt: Differs | None = None
    profile: str = "manual"
    id: object = "plain1"
    stored: dict = field(default_factory=dict)
    offer: str = "A"
    # Changes to the request, or a whole message to send in its place.
    fields: dict = field(default_factory=dict)
    message: object = None
    # File modes, by name: autosign, autoreject or a grain.
    modes: dict = field(default_factory=dict)
    # Age in minutes of the id's file in minions_autosign, which the sign-in must remove.
    ticket: int | None = None
    # Whether another id holds an accepted key.
    neighbour: bool = False

    def result_for(self, server):
        differs = server != "saltgate" and self.salt and self.salt.result_of(server)
        return differs or self.result


ACCEPTED = gives("accepted", accepted="A")
PENDING = gives("pending", pending="A")
REJECTED = gives("refused", rejected="A")
REFUSED = gives("refused")
BAD_LOAD = gives("bad load")

IS_ACCEPTED = {"accepted": "A"}
IS_PENDING = {"pending": "A"}
IS_REJECTED = {"rejected": "A"}

SAME_KEY = "Keys are compared as numbers"
UNUSABLE_KEY = "Unusable and weak keys are refused"
DAMAGED_KEY = "A damaged key file means try again"
DOT_ID = "Ids cannot start with a dot"
MALFORMED = "Every malformed request gets `bad load`"
ALGORITHM = "Algorithms are checked first"
FIXED_ALGORITHMS = "Without a master, each minion chooses its algorithms"
ONE_STATE = "An id is in one state"
LATEST_DENIED = "The latest denied key is kept"
AUTOREJECT_TRUST = "An untrusted autoreject file stops autosigning"
BLANK_GRAIN = "A blank line matches no grain"
GRAIN_TEXT = "Grains are compared as text"
ANY_GROUP = "`permissive_pki_access` allows any group"
FULL = "The cap counts keys"


def crashes(**keys):
    """Salt's result when its handler raises: 3008 says so, and the others never answer."""
    return {
        **dict.fromkeys(BEFORE_3008, gives(SILENCE, **keys)),
        "3008.7": gives("Some exception handling minion payload", **keys),
    }


def unless_3008(result):
    """3008.7 checks the algorithms first, as saltgate does."""
    return dict.fromkeys(BEFORE_3008, result)


def only_its_own(kind):
    return Differs(FIXED_ALGORITHMS, {"3008.7": gives(f"unsigned bad {kind} algo")})


def grains(**values):
    return {"autosign_grains": values}


STATES = [
    Case("new", PENDING),
    Case("new, autosign", ACCEPTED, id="sign1"),
    Case("new, autoreject", REJECTED, id="reject1"),
    Case("new, autoreject beats autosign", REJECTED, id="both1"),
    Case("pending", PENDING, stored=IS_PENDING),
    Case("pending, autosign", ACCEPTED, id="sign1", stored=IS_PENDING),
    Case("pending, autoreject", REJECTED, id="reject1", stored=IS_PENDING),
    Case("pending, autoreject, other key", REJECTED, id="reject1", stored=IS_PENDING, offer="B"),
    Case(
        "pending, other key",
        gives("refused", pending="A", denied="B"),
        stored=IS_PENDING,
        offer="B",
    ),
    Case(
        "pending, autosign, other key",
        gives("refused", pending="A", denied="B"),
        id="sign1",
        stored=IS_PENDING,
        offer="B",
    ),
    Case("accepted", ACCEPTED, stored=IS_ACCEPTED),
    Case("accepted, autoreject", ACCEPTED, id="reject1", stored=IS_ACCEPTED),
    Case(
        "accepted, other key",
        gives("refused", accepted="A", denied="B"),
        stored=IS_ACCEPTED,
        offer="B",
    ),
    Case(
        "accepted, autosign, other key",
        gives("refused", accepted="A", denied="B"),
        id="sign1",
        stored=IS_ACCEPTED,
        offer="B",
    ),
    Case("rejected", REJECTED, stored=IS_REJECTED),
    Case("rejected, autosign", REJECTED, id="sign1", stored=IS_REJECTED),
    Case("rejected, other key", REJECTED, stored=IS_REJECTED, offer="B"),
    Case(
        "denied record does not lock the owner out",
        gives("accepted", accepted="A", denied="B"),
        stored={"accepted": "A", "denied": "B"},
    ),
    Case("denied record alone", gives("pending", pending="A", denied="A"), stored={"denied": "A"}),
    Case(
        "denied twice",
        gives("refused", accepted="A", denied="C"),
        Differs(LATEST_DENIED, {"3008.7": gives("refused", accepted="A", denied="B")}),
        stored={"accepted": "A", "denied": "B"},
        offer="C",
    ),
    Case(
        "files in accepted and pending",
        gives("accepted", accepted="A", pending="A"),
        Differs(ONE_STATE, {"3008.7": gives("pending", accepted="A", pending="A")}),
        stored={"accepted": "A", "pending": "A"},
    ),
    Case(
        "files in accepted and rejected",
        gives("refused", accepted="A", rejected="A"),
        stored={"accepted": "A", "rejected": "A"},
    ),
]

KEY_TEXTS = [
    Case("offered with CRLF", ACCEPTED, stored=IS_ACCEPTED, offer="A crlf"),
    Case("offered with a final newline", ACCEPTED, stored=IS_ACCEPTED, offer="A newline"),
    Case("stored with CRLF", ACCEPTED, stored={"accepted": "A crlf"}),
    Case("stored with a final newline", ACCEPTED, stored={"accepted": "A newline"}),
    Case("new PKCS#1 key", ACCEPTED, id="sign1", offer="A pkcs1"),
    Case(
        "stored as PKCS#1",
        ACCEPTED,
        Differs(SAME_KEY, gives("refused", accepted="A", denied="A")),
        stored={"accepted": "A pkcs1"},
    ),
    Case("4096 bits", gives("accepted", accepted="large"), id="sign1", offer="large"),
    Case("junk", REFUSED, Differs(UNUSABLE_KEY, gives("pending", pending="junk")), offer="junk"),
    Case(
        "junk, autosign",
        REFUSED,
        Differs(UNUSABLE_KEY, gives("refused", accepted="junk")),
        id="sign1",
        offer="junk",
    ),
    Case(
        "junk for an accepted id",
        gives("refused", accepted="A"),
        Differs(UNUSABLE_KEY, gives("refused", accepted="A", denied="junk")),
        stored=IS_ACCEPTED,
        offer="junk",
    ),
    Case(
        "1024 bits",
        REFUSED,
        Differs(UNUSABLE_KEY, gives("accepted", accepted="weak")),
        id="sign1",
        offer="weak",
    ),
    Case(
        "truncated accepted file",
        gives("pending", accepted="truncated"),
        Differs(DAMAGED_KEY, gives("refused", accepted="truncated", denied="A")),
        id="sign1",
        stored={"accepted": "truncated"},
    ),
]

IDS = [
    *(
        Case(f"invalid id {text!r}", REFUSED, id=text)
        for text in ("", ".", "..", "a/b", "../minions/a", "/a", "a\\b")
    ),
    *(Case(f"odd id {text!r}", PENDING, id=text) for text in ("a b", "a*", "a\nb", "wéb", "SIGN1")),
    Case("id of 255 bytes", PENDING, id="x" * 255),
    Case("id of 256 bytes", REFUSED, Differs(MALFORMED, crashes()), id="x" * 256),
    Case("id with a leading dot", REFUSED, Differs(DOT_ID, PENDING), id=".hidden"),
    Case(
        "id with NUL",
        BAD_LOAD,
        Differs(MALFORMED, gives("bad load: id contains a null byte")),
        id="a\0b",
    ),
    Case(
        "id is a number",
        BAD_LOAD,
        Differs(MALFORMED, gives("bad load: id 5 is not a string")),
        id=5,
    ),
    Case(
        "id is not UTF-8",
        BAD_LOAD,
        Differs(MALFORMED, gives(r"bad load: id b'\xff\xfe' is not a string")),
        id=b"\xff\xfe",
    ),
]

RULES = [
    Case("ticket", ACCEPTED, ticket=0),
    Case("ticket near its end", ACCEPTED, ticket=115),
    Case("expired ticket", PENDING, ticket=125),
    Case("ticket, pending", ACCEPTED, ticket=0, stored=IS_PENDING),
    Case("ticket, autoreject", REJECTED, ticket=0, id="reject1"),
    Case("grain", ACCEPTED, fields=grains(uuid="abc-123")),
    Case("grain, pending", ACCEPTED, fields=grains(uuid="abc-123"), stored=IS_PENDING),
    Case("grain, autoreject", REJECTED, fields=grains(uuid="abc-123"), id="reject1"),
    Case("one grain of two", ACCEPTED, fields=grains(serial="7", uuid="abc-123")),
    Case("grain with another value", PENDING, fields=grains(uuid="abc-1234")),
    Case("grain in another file", PENDING, fields=grains(serial="abc-123")),
    Case("grain equal to a comment", PENDING, fields=grains(uuid="# secret")),
    Case("grain name is a path", PENDING, fields=grains(**{"../grains/uuid": "abc-123"})),
    Case("empty grain", PENDING, Differs(BLANK_GRAIN, ACCEPTED), fields=grains(uuid="")),
    Case(
        "number grain",
        ACCEPTED,
        Differs(GRAIN_TEXT, {"3006.30": PENDING}),
        fields=grains(serial=42),
    ),
    Case(
        "nil grain", ACCEPTED, Differs(GRAIN_TEXT, {"3006.30": PENDING}), fields=grains(serial=None)
    ),
    Case("group-writable autosign", PENDING, id="sign1", modes={"autosign": 0o664}),
    Case("world-writable autosign", PENDING, id="sign1", modes={"autosign": 0o646}),
    Case("group-writable grain", PENDING, fields=grains(uuid="abc-123"), modes={"uuid": 0o664}),
    Case(
        "world-writable autoreject",
        PENDING,
        Differs(AUTOREJECT_TRUST, ACCEPTED),
        id="both1",
        modes={"autoreject": 0o646},
    ),
    Case(
        "world-writable autoreject, accepted",
        ACCEPTED,
        stored=IS_ACCEPTED,
        modes={"autoreject": 0o646},
    ),
    Case(
        "permissive, world-writable",
        PENDING,
        profile="permissive",
        id="sign1",
        modes={"autosign": 0o666},
    ),
    Case(
        "permissive, group-writable",
        ACCEPTED,
        Differs(ANY_GROUP, PENDING if os.geteuid() == 0 else ACCEPTED),
        profile="permissive",
        id="sign1",
        modes={"autosign": 0o664},
    ),
]

AUTO_ACCEPT = [
    Case("auto_accept", ACCEPTED, profile="auto"),
    Case("auto_accept, autoreject", REJECTED, profile="auto", id="reject1"),
    Case("auto_accept, rejected", REJECTED, profile="auto", stored=IS_REJECTED),
    Case(
        "at the cap, new", gives("full"), Differs(FULL, ACCEPTED), profile="capped", neighbour=True
    ),
    Case("at the cap, known", ACCEPTED, profile="capped", stored=IS_ACCEPTED, neighbour=True),
]

OPEN_MODE = [
    Case("open", ACCEPTED, profile="open"),
    Case("open, autoreject", ACCEPTED, profile="open", id="reject1"),
    Case("open, invalid id", REFUSED, profile="open", id="a/b"),
    Case("open, other key", ACCEPTED, profile="open", stored={"accepted": "B"}),
    Case("open, empty key", REFUSED, profile="open", offer="empty"),
    Case(
        "open, junk",
        gives("refused", accepted="A"),
        Differs(UNUSABLE_KEY, gives("refused", accepted="junk")),
        profile="open",
        stored=IS_ACCEPTED,
        offer="junk",
    ),
    *(
        Case(
            f"open, {state}",
            ACCEPTED,
            Differs(
                ONE_STATE,
                dict.fromkeys(BEFORE_3008, gives("accepted", accepted="A", **{state: "B"})),
            ),
            profile="open",
            stored={state: "B"},
        )
        for state in ("pending", "rejected")
    ),
]

V0 = {"version": ABSENT, "nonce": ABSENT, "enc_algo": ABSENT, "sig_algo": ABSENT}
V2 = {"version": 2, "enc_algo": ABSENT, "sig_algo": ABSENT}

VERSIONS = [
    Case("version 0, new", gives("unsigned pending", pending="A"), fields=V0),
    Case("version 0, accepted", gives("unsigned accepted", accepted="A"), id="sign1", fields=V0),
    Case("version 0, rejected", gives("unsigned refused", rejected="A"), id="reject1", fields=V0),
    Case("version 0, invalid id", gives("unsigned refused"), id="a/b", fields=V0),
    Case("version 1", gives("unsigned pending", pending="A"), fields={"version": 1}),
    Case("version 2, new", PENDING, fields=V2),
    Case("version 2, accepted", ACCEPTED, id="sign1", fields=V2),
    Case("version 2, rejected", REJECTED, id="reject1", fields=V2),
    Case("version 4", ACCEPTED, profile="auto", fields={"version": 4}),
    Case("version 0 by default", BAD_LOAD, profile="auto", fields=V0),
    Case("version 2 by default", BAD_LOAD, profile="auto", fields=V2),
    Case("negative version", BAD_LOAD, profile="auto", fields={"version": -3}),
    Case(
        "version as text",
        BAD_LOAD,
        Differs(MALFORMED, ACCEPTED),
        profile="auto",
        fields={"version": "3"},
    ),
]

ALGORITHMS = [
    *(
        Case(
            f"OAEP-{oaep} with PKCS1v15-{signature}",
            ACCEPTED,
            only_its_own("enc" if signature == "SHA1" else "sig"),
            id="sign1",
            fields={"enc_algo": f"OAEP-{oaep}", "sig_algo": f"PKCS1v15-{signature}"},
        )
        for oaep, signature in (("SHA224", "SHA224"), ("SHA1", "SHA224"), ("SHA224", "SHA1"))
    ),
    Case(
        "pending under SHA-224",
        PENDING,
        only_its_own("sig"),
        fields={"sig_algo": "PKCS1v15-SHA224"},
    ),
    Case("no token", ACCEPTED, stored=IS_ACCEPTED, fields={"token": ABSENT}),
    Case("stale token", ACCEPTED, stored=IS_ACCEPTED, fields={"token": b"\x80" * 256}),
    Case("short token", ACCEPTED, stored=IS_ACCEPTED, fields={"token": b"\x80"}),
    Case(
        "unknown enc_algo",
        gives("unsigned bad enc algo"),
        Differs(ALGORITHM, unless_3008(gives("unsigned bad enc algo", accepted="A"))),
        id="sign1",
        fields={"enc_algo": "OAEP-MD5"},
    ),
    Case(
        "unknown enc_algo, new",
        gives("unsigned bad enc algo"),
        Differs(ALGORITHM, unless_3008(PENDING)),
        fields={"enc_algo": "OAEP-MD5"},
    ),
    Case(
        "unknown enc_algo, no token",
        gives("unsigned bad enc algo"),
        Differs(ALGORITHM, unless_3008(gives(SILENCE, accepted="A"))),
        id="sign1",
        fields={"enc_algo": "OAEP-MD5", "token": ABSENT},
    ),
    Case(
        "unknown sig_algo",
        gives("unsigned bad sig algo"),
        Differs(ALGORITHM, unless_3008(gives("unsigned bad sig algo", pending="A"))),
        fields={"sig_algo": "PKCS1v15-MD5"},
    ),
]

SHAPES = [
    Case("unknown field", PENDING, fields={"colour": ["red", {"shade": 1.5}]}),
    Case("not a map", BAD_LOAD, message=["_auth"]),
    Case("no load", BAD_LOAD, message={"enc": "clear", "version": 3}),
    Case("no enc", BAD_LOAD, message={"load": {"cmd": "_auth"}, "version": 3}),
    Case(
        "load is not a map",
        BAD_LOAD,
        Differs(MALFORMED, gives("payload and load must be a dict")),
        message={"enc": "clear", "load": "_auth", "version": 3},
    ),
    Case("no nonce", BAD_LOAD, Differs(MALFORMED, crashes(pending="A")), fields={"nonce": ABSENT}),
    Case(
        "nonce of 65 characters", BAD_LOAD, Differs(MALFORMED, PENDING), fields={"nonce": "a" * 65}
    ),
    Case(
        "no pub",
        BAD_LOAD,
        Differs(MALFORMED, crashes(pending="empty") | {"3008.7": crashes()["3008.7"]}),
        fields={"pub": ABSENT},
    ),
]

CASES = STATES + KEY_TEXTS + IDS + RULES + AUTO_ACCEPT + OPEN_MODE + VERSIONS + ALGORITHMS + SHAPES
