"""The audit log and the history, with a real minion, a real master and its own salt-key."""

import json

import pytest

from support.minion import TOLD_TO_WAIT
from support.releases import RELEASES, slow_unless


@pytest.mark.parametrize(
    "release", [pytest.param(each, marks=slow_unless(each == RELEASES[0])) for each in RELEASES]
)
def test_a_minions_life_is_on_record(make_site, release):
    site = make_site(release).start()
    front, minion = site.front, site.minion()

    def why():
        return json.loads(front.command("why", minion.id, "--json").stdout)

    def await_change(source, target, by):
        def logged():
            lines = map(json.loads, front.command("audit", "--json", minion.id).stdout.splitlines())
            return (source, target, by, finger) in [
                (line["from"], line["to"], line["by"], line["fingerprint"]) for line in lines
            ]

        front.wait_until(f"a line from {source} to {target}", logged)

    minion.start().wait_for_log(TOLD_TO_WAIT)
    finger = why()["fingerprint"]
    assert [finding["diagnosis"] for finding in why()["findings"]] == ["pending"]
    await_change(None, "pending", "minion")

    site.master.key("-a", minion.id, "-y")
    await_change("pending", "accepted", "outside")
    site.wait_for_start(minion)
    assert [finding["diagnosis"] for finding in why()["findings"]] == ["signed_in"]
    assert {"accepted", "request"} <= {row["outcome"] for row in why()["sign_ins"]}
    [listed] = json.loads(front.command("minions", "--json").stdout)
    assert (listed["address"], listed["transport"], listed["version"]) == ("127.0.0.1", "zeromq", 3)

    minion.stop()
    site.master.key("-d", minion.id, "-y")
    await_change("accepted", None, "outside")
    front.wait_until("the rotation", lambda: "cause=master" in front.command("audit").stdout)
