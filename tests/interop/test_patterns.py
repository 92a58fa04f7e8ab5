"""Autosign and autoreject patterns, compared with Salt's own matcher."""

import json

import pytest

from support.client import ABSENT, Connection, SignIn
from support.gate import Saltgate
from support.keys import private_key, public_pem
from support.process import run
from support.releases import RELEASES, program

# These must match exactly the ids that they match in Salt, but for those in NOT_MEANT.
EVERYDAY = [
    *("web1", "WEB1", "web*", "web?", "*", "*1", "w*b*", "web[0-9]", "web[!0-9]", "web[12]"),
    *("*.example.com", "web1.example.com", r".*\.example\.com", "web.", "web.*", "web.+"),
    *("foo|bar", "(foo|bar)", "(?:foo|bar)x?", "^web1$", r"web\d+", r"web\d{2}", r"\w+"),
    *("web[^0-9]", "[a-z]+[0-9]{1,2}", r"(?!db)\w+1", r"(?=web).*\d", "wéb?"),
    *("web[", "(web", "web1)", "a b", "web1 # note", "+"),
]

# What Salt's reading of a line takes by accident. These are rejected, but never accepted.
NOT_MEANT = {
    "web1.example.com": {"web1xexample.com"},
    "web.": {
        *("web1", "web2", "weba", "web[", "web]", "web&", "web-"),
        *("web\u0661", "web\u00b2", "web\u0301", "web\x1c"),
    },
    "foo|bar": {"foox"},
}

# Where Python's dialect is its own, saltgate may admit fewer ids than Salt, but never more.
PECULIAR = [
    *("web[[:digit:]]", "web[[:alpha:]]+", r"web\p{N}", r"\pL+\d", r"web\x{31}", r"web\x31"),
    *("(?i)web1", "(?i:web)1", "w(?i)EB1", "(?x) w e b 1", "(?s:.*)", r"(?a:\w+)", "(?-u:.+)"),
    *("web[0-9&&1]", "web[0-9--2]", "web[a~~1]", "web[[0-9]]", "web[]1]", "web[!]]", "web[9-0]"),
    *("web[!9-0]", "web[^9-0]", r"web[\d-a]", r"web[\1]", "web[1-]", "web[--1]", r"web[\b1]"),
    *("web1{,2}", "web1{1, 2}", "web{1,2}", "web1{", "web{db,1}", "web1**", "web1++", "web1{1}{2}"),
    *(r"web1\z", r"web1\Z", r"\Aweb1", r"\<web1\>", r"web\h", r"\Qweb1\E", r"web1\b", r"we\Kb1"),
    *(r"web(1)\1", r"web(?P<n>1)(?P=n)", r"web(?<n>1)", r"web(1)\k<1>", r"web(1)\g<1>", r"web\061"),
    *(
        r".*(?<!1)",
        r".*(?<=b+)1",
        r".*(?<=b|eb)1",
        "(?>web)1",
        "web(?#note)1",
        "(w)?(?(1)eb1|db1)",
        "web1|",
    ),
    *("|web1", "$", "web1$|x", r"web1\R?", r"web\N{DIGIT ONE}", r"web\s", r"web\S", r"web\W"),
    *(r"web\D", r"web\w", "web1\\", r"web\1", r"web\-1", "web1)|(x", r"web1\n", "web1$\\n", "^*"),
]

IDS = [
    *("web", "web1", "WEB1", "web2", "web11", "web12", "weba", "web-1", "db1", "foo", "bar"),
    *("foox", "xbar", "barx", "web1.example.com", "web1xexample.com", "example.com", "a b"),
    *("web[", "web]", "webd]", "web1]", "web1{", "web1{1, 2}", "web&", "web-", "<web1>", "wéb1"),
    # A final newline, an Arabic digit, a superscript, a combining accent, a separator.
    *("web1\n", "web\u0661", "web\u00b2", "web\u0301", "web\x1c"),
]

ORACLE = """
import json, sys
from salt.utils.stringutils import expr_match
patterns, ids = json.load(sys.stdin)
json.dump({p: [i for i in ids if expr_match(i, p)] for p in patterns}, sys.stdout)
"""


@pytest.fixture(scope="module")
def salt_matches():
    question = json.dumps([EVERYDAY + PECULIAR, IDS])
    answer = run(program(RELEASES[0], "python"), "-c", ORACLE, stdin=question)
    return {pattern: set(ids) for pattern, ids in json.loads(answer.stdout).items()}


def decider(folder, rule, **settings):
    """Yield a function from a pattern to the reply that each pending id then gets."""
    gate, rules, key = Saltgate(folder), folder / "rules", private_key("A")

    def replies(pattern, ids=IDS):
        rules.with_suffix(".new").write_text(f"{pattern}\n")
        rules.with_suffix(".new").replace(rules)
        master = gate.public_pem()
        result = {name: SignIn(master, name, key, token=ABSENT).send(connection) for name in ids}
        for state, path in gate.keys.files():
            if state != "pending":
                path.replace(gate.keys.folder("pending", path.name) / path.name)
        return result

    rules.touch()
    gate.pki_dir.mkdir(0o700)
    for name in IDS:
        gate.keys.put("pending", name, public_pem(key))
    try:
        gate.start(**{rule: rules}, **settings)
        with Connection(gate.port) as connection:
            yield replies
    finally:
        gate.stop()


@pytest.fixture(scope="module")
def autosign(tmp_path_factory):
    yield from decider(tmp_path_factory.mktemp("autosign"), "autosign_file")


@pytest.fixture(scope="module")
def autoreject(tmp_path_factory):
    yield from decider(tmp_path_factory.mktemp("autoreject"), "autoreject_file", auto_accept=True)


def admitted(replies):
    assert set(replies.values()) <= {"accepted", "pending", "refused"}
    return {name for name, reply in replies.items() if reply == "accepted"}


@pytest.mark.parametrize("pattern", EVERYDAY)
def test_everyday_pattern_matches_as_in_salt(autosign, autoreject, salt_matches, pattern):
    not_meant = NOT_MEANT.get(pattern, set())
    assert not_meant <= salt_matches[pattern]
    assert admitted(autosign(pattern)) == salt_matches[pattern] - not_meant
    assert admitted(autoreject(pattern)) == set(IDS) - salt_matches[pattern]


@pytest.mark.parametrize("pattern", PECULIAR)
def test_no_pattern_admits_more_than_in_salt(autosign, autoreject, salt_matches, pattern):
    assert admitted(autosign(pattern, set(IDS) - salt_matches[pattern])) == set()
    assert admitted(autoreject(pattern, salt_matches[pattern])) == set()
