"""Real minions that join a stock master with a token."""

from support.enrolment import set_up_with_token
from support.keys import private_key, public_pem
from support.minion import TOLD_TO_WAIT
from support.releases import each_release
from support.site import edit_settings


def join(site, folder, *flags):
    minion = site.minion(folder)
    minion.id = "web1"
    edit_settings(minion.root / "minion", id=minion.id)
    token = set_up_with_token(minion, site.front, "--salt-config", site.root, *flags)
    site.reach(minion.start())
    assert TOLD_TO_WAIT not in minion.log()
    assert token not in site.front.log() + repr(site.bus.events("salt/auth"))
    return minion


@each_release("3008.7")
def test_a_token_admits_a_minion(make_site, release):
    site = make_site(release).start()
    join(site, "first")
    assert site.bus.events("salt/auth")[0]["act"] == "accept"
    site.assert_saltgate_answered()


@each_release()
def test_a_reimaged_minion_replaces_its_key_and_the_master_rotates(make_site, release):
    site = make_site(release).start()
    join(site, "first").stop()
    reimaged = join(site, "reimaged", "--replace", "web1")
    site.front.wait_until("a rotation", lambda: site.bus.events("key"))
    site.reach(reimaged)
    site.assert_saltgate_answered()


@each_release("3006.30", "3008.7")
def test_a_rotation_does_not_wait_for_the_masters_maintenance(make_site, release):
    site = make_site(release, loop_interval=3600).start()
    stays = join(site, "stays")
    site.master.keys.put("accepted", "goes", public_pem(private_key("goes")))
    site.front.wait_until("its line", lambda: "id=goes" in site.front.command("audit").stdout)
    (site.root / "pki/minions/goes").unlink()
    site.front.wait_until("a rotation", lambda: site.bus.events("key", rotate_aes_key=True))
    site.front.wait_until("the key", lambda: "cause=master" in site.front.command("audit").stdout)
    site.reach(stays)
    assert "Cannot rotate" not in site.master.log()
    assert len(site.bus.events("key", rotate_aes_key=True)) == 1
