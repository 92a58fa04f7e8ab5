"""Real minions that join with a token, set up from what `--cloud-init` prints."""

from support.enrolment import set_up_with_token
from support.minion import TOLD_TO_WAIT
from support.releases import each_release


@each_release()
def test_a_token_admits_one_minion_and_another_replaces_it(gate, make_minion, release):
    gate.start()
    where = ("--state-dir", gate.pki_dir)
    first = make_minion(release, gate)
    token = set_up_with_token(first, gate, *where)
    first.start().assert_signs_in(gate)
    first.stop()
    assert TOLD_TO_WAIT not in first.log()

    gate.forget_publish_port_calls()
    reimaged = make_minion(release, gate)
    set_up_with_token(reimaged, gate, *where, "--replace", "web1")
    reimaged.start().assert_signs_in(gate)
    reimaged.stop()
    assert reimaged.public_pem() != first.public_pem()

    gate.key("-d", "web1", "-y")
    first.restart(gate)
    first.wait_for_log(TOLD_TO_WAIT)
    gate.wait_for_log("is spent")
    assert token not in gate.log()
