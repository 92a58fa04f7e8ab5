"""saltgate takes over from a real salt-master, and its minions notice nothing."""

import pytest

from support.keys import private_key, public_pem
from support.releases import RELEASES, each_release

READY = "Minion is ready to receive requests"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_takes_over(gate, master, minion, *import_flags, **settings):
    minion.start().wait_for_log(READY)
    minion.stop()
    master.stop()
    source, minion_keys = snapshot(master.pki_dir), snapshot(minion.pki_dir)

    gate.import_from(master.pki_dir, *import_flags)
    gate.start(port=master.port, **settings)

    minion.start().assert_signs_in(gate)
    assert snapshot(minion.pki_dir) == minion_keys
    assert snapshot(master.pki_dir) == source


@each_release(*RELEASES)
def test_minion_of_the_old_master_signs_in(gate, make_master, make_minion, release):
    master = make_master(release, auto_accept=True).start()
    assert (master.pki_dir / "master.pem").is_symlink() == (release >= "3008")
    for state in ("pending", "rejected", "denied"):
        master.keys.put(state, f"{state}1", public_pem(private_key(state)))

    assert_takes_over(gate, master, make_minion(release, master))

    ours, theirs = (
        {entry: text.strip() for entry, text in server.keys.listing().items()}
        for server in (gate, master)
    )
    assert ours == theirs


@each_release("3007.17")
def test_signing_key_is_carried_over(gate, make_master, make_minion, release):
    master = make_master(release, auto_accept=True, master_sign_pubkey=True).start()
    minion = make_minion(release, master, verify_master_pubkey_sign=True)
    signer = (master.pki_dir / "master_sign.pub").read_text()
    (minion.pki_dir / "master_sign.pub").write_text(signer)
    assert_takes_over(gate, master, minion)


# Earlier masters make such a key, but cannot sign with it.
@pytest.mark.parametrize("release", ["3008.7"])
def test_master_key_under_a_passphrase(gate, make_master, make_minion, tmp_path, release):
    master = make_master(release, auto_accept=True, key_pass="correct horse").start()
    assert "ENCRYPTED" in (master.pki_dir / "master.pem").read_text()
    passphrase = tmp_path / "passphrase"
    passphrase.touch(0o600)
    passphrase.write_text("correct horse\n")

    assert_takes_over(gate, master, make_minion(release, master), key_pass_file=passphrase)
    assert "ENCRYPTED" in (gate.pki_dir / "master.pem").read_text()
