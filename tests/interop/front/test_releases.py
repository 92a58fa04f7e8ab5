"""Masters of older and newer releases, and masters that choose their own algorithms."""

import shutil

import pytest

from support.client import ABSENT, Connection, SignIn
from support.keys import private_key
from support.process import run
from support.releases import OLD_MASTERS, program, slow_unless

RELAYED, ANSWERED = OLD_MASTERS

RSA = [
    ("OAEP-SHA256", "PSS-SHA256"),
    ("OAEP-SHA384", "PSS-SHA384"),
    ("OAEP-SHA512", "PSS-SHA512"),
    ("OAEP-SHA256", "PKCS1v15-SHA256"),
    ("OAEP-SHA224", "PKCS1v15-SHA384"),
    ("OAEP-SHA1", "PKCS1v15-SHA512"),
]
OTHERS = {
    "symmetric_algorithm": {"symmetric_algorithm": "aes-256-gcm-sha384"},
    "encryption_algorithm": {"encryption_algorithm": "X25519-HKDF-SHA256"},
    "key_type": {
        "key_type": "ed25519",
        "signing_algorithm": "Ed25519-NONE",
        "encryption_algorithm": "X25519-HKDF-SHA256",
    },
    "key_type: mldsa87": {
        "key_type": "mldsa87",
        "signing_algorithm": "MLDSA87-NONE",
        "encryption_algorithm": "MLKEM1024-HKDF-SHA384",
        "symmetric_algorithm": "aes-256-gcm-sha384",
    },
}

# The engine reports this release in place of the real one.
POSING = '\nsalt.version.__version__ = "3008.99"\n'


def start_passing(site, reason):
    site.start_master()
    site.master.wait_until("the engine", (site.root / "s/saltgate.ipc").exists)
    site.front.start().wait_for_log(reason)
    return site


@pytest.mark.parametrize(("encryption", "signing"), RSA)
def test_alone_a_minion_may_name_any_rsa_algorithms(gate, encryption, signing):
    gate.start(auto_accept=True)
    fields = {"enc_algo": encryption, "sig_algo": signing}
    request = SignIn(gate.public_pem(), "web1", private_key("visitor"), **fields)
    with Connection(gate.port) as connection:
        assert request.send(connection) == "accepted"


@pytest.mark.parametrize(
    ("encryption", "signing"),
    [pytest.param(*pair, marks=slow_unless(pair == RSA[0])) for pair in RSA],
)
def test_the_masters_rsa_algorithms_are_answered_and_no_others(make_site, encryption, signing):
    algorithms = {"encryption_algorithm": encryption, "signing_algorithm": signing}
    site = make_site("3008.7", auto_accept=True, master_sign_pubkey=True, **algorithms).start()
    minion = site.minion(verify_master_pubkey_sign=True, **algorithms)
    shutil.copy(site.master.pki_dir / "master_sign.pub", minion.root / "pki")
    site.wait_for_start(minion.start())
    site.reach(minion)
    site.assert_saltgate_answered()
    assert site.sign_in("web2") == "unsigned bad sig algo"
    wrong = {"sig_algo": signing, "enc_algo": "OAEP-SHA224" if "224" not in encryption else ABSENT}
    assert site.sign_in("web2", **wrong) == "unsigned bad enc algo"


@pytest.mark.slow
@pytest.mark.parametrize("named", OTHERS)
def test_other_algorithms_are_left_to_the_master_by_name(make_site, named):
    signing = OTHERS[named].get("signing_algorithm", "PKCS1v15-SHA1")
    site = make_site("3008.7", publish_signing_algorithm=signing, **OTHERS[named])
    start_passing(site, named)
    minion = site.admit(site.minion(**OTHERS[named]))
    assert site.call(minion, "pillar.items") == {}
    assert site.front.sign_ins("passed") > 0
    assert "the engine does not answer" not in site.front.log()


@pytest.mark.slow
def test_a_master_from_before_session_keys_is_relayed_to(make_site):
    site = start_passing(make_site(RELAYED), "from 3006.12")
    site.admit(site.minion())
    assert site.front.relayed("return") > 0
    assert "restart" not in site.front.log()


@pytest.mark.slow
def test_an_older_bus_gets_every_event(make_site):
    site = make_site(ANSWERED).start()
    ids = [f"new{number}" for number in range(6)]
    assert [site.sign_in(each) for each in ids] == ["pending"] * 6
    site.front.command("key", "-A", "-y")
    for tag in ("salt/auth", "salt/key"):
        site.master.wait_until(
            tag, lambda tag=tag: {it["id"] for it in site.bus.events(tag)} >= set(ids)
        )
    site.admit(site.minion())
    site.assert_saltgate_answered()


@pytest.mark.slow
def test_minions_get_back_in_after_the_session_files_are_cleared(make_site):
    site = make_site("3006.30").start()
    minion = site.admit(site.minion())
    (site.root / "cache/sessions" / minion.id).unlink()
    called = run(program("3006.30", "salt-call"), "-c", minion.root, "pillar.items")
    assert "local" in called.stdout
    assert [site.call(minion, "test.ping") for _ in range(6)] == [True] * 6

    site.stop_master()
    site.front.wait_until_answering(False)
    site.start_master()
    site.front.wait_for_log("the master is back")
    site.reach(minion)
    assert "ERROR" not in site.front.log().partition("answering sign-ins")[2]


@pytest.mark.slow
def test_the_replies_of_a_real_master_pass_the_comparison_for_newer_ones(make_site):
    site = make_site("3008.7", auto_accept=True, master_sign_pubkey=True)
    with (site.root / "saltgate/engines/saltgate.py").open("a") as engine:
        engine.write(POSING)
    start_passing(site, "newer than saltgate knows")
    site.master.wait_until("a worker", lambda: site.sign_in("web1") == "accepted")
    assert [site.sign_in("web1"), site.sign_in("web2")] == ["accepted"] * 2
    site.front.wait_until_answering()
    assert site.sign_in("web3") == "accepted"
    assert site.front.sign_ins("accepted") == 1
