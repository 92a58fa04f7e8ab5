"""Real minions whose settings change the sign-in: algorithms, key sizes, grains."""

from support.keys import load_public
from support.minion import TOLD_TO_WAIT
from support.releases import each_release


@each_release("3008.7")
def test_sha224(gate, make_minion, release):
    gate.start(auto_accept=True)
    minion = make_minion(
        release, gate, encryption_algorithm="OAEP-SHA224", signing_algorithm="PKCS1v15-SHA224"
    )
    minion.cached_master_key.write_text(gate.public_pem())
    minion.start().assert_signs_in(gate)


@each_release("3007.17")
def test_4096_bit_keys(gate, make_minion, release):
    gate.start(auto_accept=True, keysize=4096)
    minion = make_minion(release, gate, keysize=4096)
    minion.cached_master_key.write_text(gate.public_pem())
    minion.start().assert_signs_in(gate)
    assert [load_public(end.public_pem()).key_size for end in (gate, minion)] == [4096, 4096]


@each_release("3006.30")
def test_autosign_grains(gate, make_minion, tmp_path, release):
    allowed = tmp_path / "grains/uuid"
    allowed.parent.mkdir()
    allowed.write_text("another-machine\n")
    gate.start(autosign_grains_dir=allowed.parent)
    minion = make_minion(
        release, gate, grains={"uuid": "abc-123"}, autosign_grains=["missing", "uuid"]
    )
    minion.start().wait_for_log(TOLD_TO_WAIT)

    allowed.write_text("another-machine\nabc-123\n")
    minion.assert_signs_in(gate)
