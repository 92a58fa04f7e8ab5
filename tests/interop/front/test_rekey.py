"""Real masters and minions go through a change of the master key."""

import json
import shutil
import subprocess

import pytest

from harness.postgres import postgres
from support.fleet import Fleet
from support.gate import BINARY
from support.process import Daemon, free_port
from support.releases import RELEASES, program
from support.site import DEFAULT, edit_settings

STATE = """
{{ opts["root_dir"] }}/applied:
  file.managed:
    - contents: {{ pillar.get("word", "no pillar") }}
"""


def status(site):
    return json.loads(site.front.command("rekey status", "--json").stdout)


def left(site):
    return {minion["id"]: minion["hindrances"] for minion in status(site)["left"]}


def await_left(site, expected):
    site.front.wait_until(f"only {expected} to be left", lambda: left(site) == expected)


def restart_master(site):
    site.stop_master()
    site.start_master()
    site.front.wait_until_answering()


def with_state(site):
    (site.root / "pillar/top.sls").write_text("base: {'*': [word]}")
    (site.root / "pillar/word.sls").write_text("word: sesame")
    (site.root / "states/word.sls").write_text(STATE)
    return site


def assert_works_on(site, key, minions):
    for minion in minions:
        assert minion.cached_master_key.read_text().split() == status(site)[key].split()
        site.reach(minion)
        assert site.call(minion, "match.pillar", "word:sesame") is True
        site.call(minion, "state.apply", "word")
        assert (minion.root / "applied").read_text() == "sesame\n"


def started(site, *minions):
    for minion in minions:
        minion.start()
    for minion in minions:
        site.wait_for_start(minion)
        site.reach(minion)
    return minions


def rotations(site):
    return site.front.command("audit", "--json").stdout.count('"cause":"master"')


@pytest.mark.slow
@pytest.mark.parametrize("aborts", [False, True], ids=["finish", "abort"])
@pytest.mark.parametrize("release", RELEASES)
def test_from_2048_to_4096_bits_while_jobs_run(make_site, release, aborts):
    site = with_state(make_site(release, auto_accept=True, keysize=2048)).start()
    finger = json.loads(site.front.command("key", "-F", "--out=json").stdout)["local"]["master.pub"]
    # Each release has each part with one of the masters.
    turn = RELEASES.index(release)
    first, second, third = RELEASES[turn:] + RELEASES[:turn]
    # After a master's restart, a 3007 minion starts anew each second unless it knows this port.
    port = {"publish_port": json.loads((site.root / "master").read_text())["publish_port"]}
    minions = steady, off, restarts, pinned = started(
        site,
        site.minion("steady", first, **port),
        site.minion("off", second, **port),
        site.minion("restarts", third, **port),
        site.minion("pinned", second, master_finger=finger, **port),
    )
    off.stop()

    told = site.front.command("rekey start", "--bits", 4096, "-y").stdout
    assert "pinned: remove master_finger" in told
    assert "checked when they appear: off" in told
    assert "restart salt-master" in told
    assert site.call(steady, "test.echo", "meanwhile") == "meanwhile"
    assert status(site)["on_new"] == 0
    restarts.stop()
    restarts.start()
    site.reach(restarts)
    restart_master(site)
    await_left(site, {"off": [], "pinned": ["master_finger"]})
    assert_works_on(site, "new_public_key", [steady, restarts])

    # It has no pillar, and so runs no state.
    assert "The master's key is being changed" in str(site.call(pinned, "state.apply", "word"))
    assert not (pinned.root / "applied").exists()
    refused = subprocess.run(
        [BINARY, "rekey", "finish", "-y", "--salt-config", site.root], capture_output=True
    )
    assert refused.returncode == 1
    assert b"pinned" in refused.stdout

    if aborts:
        site.front.command("rekey abort")
        restart_master(site)
    else:
        edit_settings(pinned.root / "minion", master_finger=DEFAULT)
        pinned.stop()
        pinned.start()
    off.start()
    await_left(site, {})
    before = rotations(site)
    site.front.command("rekey finish", "-y")
    site.front.wait_until("a rotation", lambda: rotations(site) > before)
    site.front.terminate()
    site.front.start().wait_until_answering()
    assert_works_on(site, "old_public_key" if aborts else "new_public_key", minions)


@pytest.mark.parametrize(
    ("release", "settings"),
    [
        pytest.param("3008.7", {}),
        # Salt 3006 signs no pillar with a key that has a passphrase.
        pytest.param("3006.30", {"master_sign_pubkey": True}, marks=pytest.mark.slow),
        pytest.param(
            "3008.7", {"master_sign_pubkey": True, "key_pass": "sesame"}, marks=pytest.mark.slow
        ),
    ],
    ids=["plain", "signed-3006", "signed-3008"],
)
def test_a_job_swaps_the_pin_with_no_restart_of_the_minion(make_site, release, settings):
    site = with_state(make_site(release, auto_accept=True, **settings)).start()
    minion = site.minion(verify_master_pubkey_sign=bool(settings))
    if settings:
        minion.pki_dir.mkdir(exist_ok=True)
        shutil.copy(site.master.pki_dir / "master_sign.pub", minion.pki_dir)
    started(site, minion)
    assert "All 1 minions can be moved" in site.front.command("rekey start", "-y").stdout
    restart_master(site)
    await_left(site, {})
    site.front.command("rekey finish", "-y")
    assert_works_on(site, "new_public_key", [minion])


@pytest.mark.slow
def test_no_pin_is_swapped_until_both_masters_run_on_the_new_key(make_site):
    with postgres() as server:
        fleet = Fleet(make_site, server, ("3008.7", "3006.30"))
        one, two = map(with_state, fleet.sites)
        minion = fleet.minion("guest1", "3008.7").start()
        for site in fleet.sites:
            site.reach(minion)
        one.front.command("rekey start", "-y")
        restart_master(one)
        one.reach(minion)
        one.front.wait_until("advice", lambda: status(one)["next"].count("salt2") == 0)
        assert "restart salt-master: salt3" in status(one)["next"]
        assert minion.cached_master_key.read_text().split() == status(one)["old_public_key"].split()
        two.front.command("rekey start", "-y")
        restart_master(two)
        await_left(two, {})
        before = rotations(one)
        one.front.command("rekey finish", "-y")
        one.front.wait_until("two rotations", lambda: rotations(one) >= before + 2)
        for site in fleet.sites:
            assert_works_on(site, "new_public_key", [minion])


@pytest.mark.slow
@pytest.mark.parametrize("release", ["3006.30", "3007.17"])
def test_a_syndic_moves_and_keeps_its_pin_of_the_lower_master(make_site, release):
    publish_port = free_port()
    top = make_site(release, order_masters=True, auto_accept=True, publish_port=publish_port)
    lower = make_site(
        release, auto_accept=True, syndic_master="127.0.0.1", syndic_master_port=top.front.port
    )
    top.start()
    (minion,) = started(lower, lower.start().minion("syndic"))
    # A syndic has the id and the pki_dir of the minion on its host.
    shutil.copy(minion.root / "minion", lower.root)
    folders = {"root_dir": "/", "sock_dir": lower.root / "s", "pidfile": lower.root / "pid"}
    edit_settings(lower.root / "minion", publish_port=publish_port, **folders)
    syndic = lower.own(Daemon(lower.root / "syndic.log"))
    syndic.spawn(program(release, "salt-syndic"), "-c", lower.root)
    top.reach(minion)
    lower_pin = minion.cached_master_key.read_text()

    assert "All 1 minions can be moved" in top.front.command("rekey start", "-y").stdout
    restart_master(top)
    await_left(top, {})
    top.front.command("rekey finish", "-y")
    swapped = (minion.pki_dir / "syndic_master.pub").read_text()
    assert swapped.split() == status(top)["new_public_key"].split()
    assert minion.cached_master_key.read_text() == lower_pin
    restart_master(top)
    top.reach(minion)
