"""A real salt-master takes over from saltgate, and its minions notice nothing."""

import json

from support.client import Connection, SignIn
from support.gate import BINARY
from support.keys import private_key, public_pem
from support.minion import TOLD_TO_WAIT
from support.process import run
from support.releases import each_release, program


@each_release("3008.7")
def test_a_stock_master_starts_on_an_export(gate, make_master, make_minion, release):
    master = make_master(release, master_sign_pubkey=True)
    gate.start(port=master.port, master_sign_pubkey=True)
    minion = make_minion(release, gate, verify_master_pubkey_sign=True)
    (minion.pki_dir / "master_sign.pub").write_text((gate.pki_dir / "master_sign.pub").read_text())
    minion.start().wait_for_log(TOLD_TO_WAIT)
    gate.key("-a", minion.id, "-y")
    minion.assert_signs_in(gate)
    minion.stop()
    for state in ("pending", "rejected", "denied"):
        gate.keys.put(state, f"{state}1", public_pem(private_key("other")))
    gate.keys.put("accepted", "torn", "no key")
    listing = json.loads(gate.key("-L", "--out=json").stdout)

    run(BINARY, "export", master.pki_dir, "--state-dir", gate.pki_dir)
    gate.stop()
    master.start()

    assert json.loads(master.key("-L", "--out=json").stdout) == listing
    # Pillar and a job's return both need the master to know this minion's key.
    call = run(program(release, "salt-call"), "-c", minion.root, "--out=json", "test.ping")
    assert json.loads(call.stdout) == {"local": True}
    assert minion.cached_master_key.read_text().strip() == gate.public_pem().strip()
    with Connection(master.port) as connection:
        SignIn(master.public_pem(), "torn", private_key("other")).send(connection)
    now = json.loads(master.key("-L", "--out=json").stdout)
    assert (now["minions_pre"], now["minions_denied"]) == (["pending1"], ["denied1", "torn"])
