"""How real minions decide to trust saltgate: token, fingerprint and signed master key."""

import json
import shutil

import pytest

from support.keys import private_key, private_pem, public_pem
from support.minion import DISTRUSTS_MASTER
from support.releases import RELEASES, each_release


def cache_a_stale_master_key(minion):
    minion.cached_master_key.write_text(public_pem(private_key("former master")))


def verifying_minion(make_minion, release, gate, signer, **settings):
    """A minion that gets in only if a valid `pub_sig` makes it drop a stale master key."""
    minion = make_minion(release, gate, verify_master_pubkey_sign=True, **settings)
    shutil.copy(signer, minion.pki_dir / "master_sign.pub")
    cache_a_stale_master_key(minion)
    return minion


@each_release(*RELEASES)
def test_token_comes_back_after_a_restart(gate, make_minion, release):
    gate.start(auto_accept=True)
    minion = make_minion(release, gate)
    minion.start().assert_signs_in(gate)

    minion.restart(gate)
    minion.assert_signs_in(gate)


@each_release("3007.17")
def test_stale_master_key_fails_softly(gate, make_minion, release):
    gate.start(auto_accept=True)
    minion = make_minion(release, gate)
    cache_a_stale_master_key(minion)
    minion.start().wait_for_log(DISTRUSTS_MASTER)
    assert not gate.publish_port_dialled()

    # The remedy that the minion's log gives must work without restarting it.
    minion.cached_master_key.unlink()
    minion.assert_signs_in(gate)


@each_release("3008.7")
def test_printed_fingerprint_satisfies_master_finger(gate, make_minion, release):
    gate.start(auto_accept=True)
    fingerprint = json.loads(gate.key("-F", "--out=json").stdout)["local"]["master.pub"]
    make_minion(release, gate, master_finger=fingerprint).start().assert_signs_in(gate)


@each_release("3008.7")
@pytest.mark.parametrize("algorithm", ["PKCS1v15-SHA1", "PKCS1v15-SHA224"])
def test_pub_sig_from_a_signing_key(gate, make_minion, release, algorithm):
    gate.pki_dir.mkdir(0o700)
    (gate.pki_dir / "master_sign.pem").touch(0o600)
    (gate.pki_dir / "master_sign.pem").write_text(private_pem(private_key("signer")))
    signer = gate.pki_dir / "master_sign.pub"
    signer.write_text(public_pem(private_key("signer")))
    gate.start(auto_accept=True)
    minion = verifying_minion(make_minion, release, gate, signer, signing_algorithm=algorithm)
    minion.start().assert_signs_in(gate)


@each_release("3007.17")
def test_pub_sig_precomputed_by_saltgate(gate, make_minion, release):
    gate.start().stop()
    gate.key("--gen-signature", "--auto-create")
    # The point of a precomputed signature is that the signing key can be kept elsewhere.
    (gate.pki_dir / "master_sign.pem").unlink()
    gate.start(auto_accept=True, master_use_pubkey_signature=True)
    minion = verifying_minion(make_minion, release, gate, gate.pki_dir / "master_sign.pub")
    minion.start().assert_signs_in(gate)


@each_release("3006.30", "3008.7")
def test_pub_sig_precomputed_by_salt(gate, make_master, make_minion, release):
    master = make_master(release)
    master.start().stop()
    master.key("--gen-signature", "--auto-create")
    (master.pki_dir / "master_sign.pem").unlink()
    gate.import_from(master.pki_dir)
    gate.start(auto_accept=True, master_use_pubkey_signature=True)
    minion = verifying_minion(make_minion, release, gate, master.pki_dir / "master_sign.pub")
    minion.start().assert_signs_in(gate)
