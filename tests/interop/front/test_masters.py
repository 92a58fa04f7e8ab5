"""Two real masters that share a real PostgreSQL, and what fails in turn."""

import contextlib
import itertools
import json
import subprocess
import threading
import time

import pytest

from harness.postgres import postgres
from support.fleet import Fleet
from support.gate import BINARY
from support.keys import private_key, public_pem
from support.process import run
from support.releases import program

RELEASES = ["3006.30", "3007.17", "3008.7"]
PAIRS = [("3006.30", "3008.7"), ("3007.17", "3006.30"), ("3008.7", "3007.17")]
FAILOVER = {
    "master_type": "failover",
    "master_alive_interval": 3,
    "master_tries": -1,
    "retry_dns": 0,
    "auth_timeout": 3,
    "auth_tries": 1,
}


def accepted(site):
    return {path.name for path in (site.master.pki_dir / "minions").glob("[!.]*")}


def await_key(site, minion_id, is_accepted=True):
    site.front.wait_until(minion_id, lambda: (minion_id in accepted(site)) == is_accepted)


def has_rotated(site, exposed):
    return site.publish_key("guest") not in (None, exposed)


def gets_in(site, minion_id):
    return site.sign_in(minion_id) == "accepted"


def salt_key(site, *flags):
    run(*site.command("salt-key"), *flags, "-y")


def accept_and_delete_a_dozen(here, there):
    names = {f"web{number}" for number in range(12)}
    assert not any(gets_in(there, name) for name in names)
    pending = here.master.pki_dir / "minions_pre"
    here.front.wait_until("pending keys", lambda: names <= {it.name for it in pending.iterdir()})
    here.console.ask("wheel", "key.accept", ["web*"])
    there.front.wait_until("accepted keys", lambda: names <= accepted(there))

    # So many removals spread only because salt-key announces each.
    exposed = there.publish_key("web0")
    salt_key(here, "-d", "web*")
    there.front.wait_until("no keys", lambda: not names & accepted(there))
    there.front.wait_until("a rotation", lambda: has_rotated(there, exposed))


@pytest.mark.parametrize(
    "releases",
    [PAIRS[0], *(pytest.param(it, marks=pytest.mark.slow) for it in PAIRS[1:])],
    ids="+".join,
)
def test_salts_own_tools_on_either_master_reach_the_other(make_site, releases):
    with postgres() as server:
        fleet = Fleet(make_site, server, releases)
        for here, there in itertools.permutations(fleet.sites):
            accept_and_delete_a_dozen(here, there)

        here, there = fleet.sites
        cloud = "import salt.utils.cloud as c, sys; getattr(c, sys.argv[1])(*sys.argv[2:])"
        cloud = program(here.release, "python"), "-c", cloud
        run(*cloud, "accept_key", here.master.pki_dir, public_pem(private_key("visitor")), "vm1")
        await_key(there, "vm1")
        assert gets_in(there, "vm1")
        run(*cloud, "remove_key", there.master.pki_dir, "vm1")
        await_key(here, "vm1", False)
        assert fleet.rows() == {"accepted/guest"}


class Crowd(threading.Thread):
    """New simulated minions, on each master in turn. It counts those that got in."""

    def __init__(self, sites):
        super().__init__()
        self.sites, self.stopping, self.signed_in = sites, threading.Event(), {}
        self.start()

    def run(self):
        for number, site in enumerate(itertools.islice(itertools.cycle(self.sites), 1000)):
            if self.stopping.is_set():
                return
            flags = (
                f"--scenario steady --minions 10 --duration 2 --timeout 4 --seed {number} --json"
            )
            target, prefix = f"{site.front.host}:{site.front.port}", f"loadgen-{number}-"
            command = [BINARY.with_name("loadgen"), *flags.split(), "--target", target]
            done = subprocess.run([*command, "--prefix", prefix], capture_output=True, check=False)
            with contextlib.suppress(json.JSONDecodeError):
                self.signed_in[prefix] = json.loads(done.stdout)["signed_in"]
            self.stopping.wait(0.5)

    def stop(self):
        self.stopping.set()
        self.join()


@pytest.mark.slow
@pytest.mark.parametrize("releases", PAIRS, ids="+".join)
def test_any_one_part_may_fail(make_site, releases):
    with postgres("--standby") as server:
        fleet = Fleet(make_site, server, releases)
        one, two = fleet.sites
        # The failover minion is of the release that neither master has.
        (third,) = set(RELEASES) - set(releases)
        hot = [fleet.minion(f"hot{n}", release) for n, release in enumerate(releases)]
        roamer, victim = fleet.minion("roamer", third, **FAILOVER), fleet.minion("victim", third)
        for minion in (*hot, roamer, victim):
            minion.start()
            two.front.wait_until("its key", (two.master.pki_dir / "minions_pre" / minion.id).exists)
            salt_key(two, "-a", minion.id)
        crowd = one.own(Crowd(fleet.sites))
        guests = (f"guest{number}" for number in itertools.count())

        def jobs_run(*sites):
            for site, minion in itertools.product(sites, hot):
                site.reach(minion)
            reach_on_any(sites, roamer)

        def revoke(on):
            """Gives what rejects a new guest, and a check that a master has shut that one out."""
            minion_id = next(guests)
            known = {site: site.publish_key(minion_id) for site in fleet.sites}

            def is_refused(site):
                key = site.publish_key(minion_id)
                known[site] = key or known[site]
                return key is None

            def is_shut_out(site):
                site.front.wait_until("a refusal", lambda: is_refused(site))
                site.front.wait_until("a rotation", lambda: has_rotated(site, known[site]))

            assert all(known.values())
            return lambda: salt_key(on, "-r", minion_id, "--include-accepted"), is_shut_out

        jobs_run(one, two)
        for lost, left in itertools.permutations(fleet.sites):
            reject, is_shut_out = revoke(left)
            lost.front.stop()
            reject()
            is_shut_out(left)
            for minion in hot:
                left.reach(minion)
            lost.front.start().wait_until_answering()
            is_shut_out(lost)
            jobs_run(one, two)

            reject, is_shut_out = revoke(left)
            lost.master.stop()
            lost.bus.close()
            jobs_run(left)
            reject()
            is_shut_out(left)
            lost.start_master()
            lost.front.wait_until_answering()
            is_shut_out(lost)
            jobs_run(one, two)

        # A revocation on either side of a cut reaches the other when that is fixed.
        (reject_here, is_out_here), (reject_there, is_out_there) = revoke(one), revoke(two)
        for site in fleet.sites:
            site.reach(victim)
        for link in one.links:
            link.whole.clear()
        reject_here(), reject_there(), salt_key(two, "-d", victim.id)
        is_out_here(one), is_out_there(two)
        assert_deaf(two, victim, hot[0])
        jobs_run(one, two)
        assert not gets_in(one, "guest-late")
        for link in one.links:
            link.whole.set()
        is_out_here(two), is_out_there(one)
        assert_deaf(one, victim, hot[0])

        reject, is_shut_out = revoke(one)
        server.tell("crash")
        reject()
        is_shut_out(one)
        jobs_run(one, two)
        server.tell("promote")
        is_shut_out(two)
        one.front.wait_until("a new key", lambda: gets_in(one, "guest-late"))
        jobs_run(one, two)

        crowd.stop()

        def in_database():
            return {row.partition("/")[2] for row in fleet.rows() if row.startswith("accepted/")}

        one.front.wait_until("all alike", lambda: accepted(one) == accepted(two) == in_database())
        kept = in_database()
        assert {minion.id for minion in (*hot, roamer)} <= kept
        assert not kept & {victim.id, *(f"guest{number}" for number in range(7))}
        assert sum(crowd.signed_in.values()) > 50
        for prefix, count in crowd.signed_in.items():
            assert sum(name.startswith(prefix) for name in kept) >= count, prefix


def reach_on_any(sites, minion):
    """A failover minion is with one master at a time."""
    jids, due = [], 0

    def answered():
        nonlocal due
        if time.monotonic() > due:
            jids.extend((site, site.publish(minion.id, "test.ping")) for site in sites)
            due = time.monotonic() + 3
        return any(site.returns(jid, minion) for site, jid in jids)

    minion.wait_until("an answer on some master", answered)


def assert_deaf(site, victim, witness):
    """A job for everyone, which the victim would run if it could read it."""
    site.reach(witness)
    jid = site.publish("*", "test.ping")
    witness.wait_until("the job", lambda: site.returns(jid, witness))
    time.sleep(2)
    assert jid in witness.log()
    assert jid not in victim.log()
