"""Whenever the master answers sign-ins instead of saltgate, by choice or by need, jobs run."""

import contextlib
import os
import signal

import pytest

from support.client import SignIn
from support.keys import private_key, public_pem
from support.process import free_port
from support.releases import slow_unless
from support.streams import connect

CASES = {
    ("new", "visitor"): "pending",
    ("waiting", "visitor"): "pending",
    ("known", "visitor"): "accepted",
    ("known", "impostor"): "refused",
    ("banned", "visitor"): "refused",
    ("trusted-1", "visitor"): "accepted",
    ("shunned-1", "visitor"): "refused",
}


@contextlib.contextmanager
def frozen(daemon):
    os.killpg(daemon.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(daemon.process.pid, signal.SIGCONT)


def shared_files(site):
    paths = [*site.root.glob("pki/**/*"), *site.root.glob("cache/sessions/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_ordinary_cases(site):
    for state, name in (("pending", "waiting"), ("accepted", "known"), ("rejected", "banned")):
        site.master.keys.put(state, name, public_pem(private_key("visitor")).strip())
    assert {case: site.sign_in(*case) for case in CASES} == CASES


def assert_only_the_master_writes(site):
    """With the master stopped in its tracks, any change would be saltgate's."""
    request = SignIn(site.master.public_pem(), "trusted-2", private_key("visitor"))
    with connect(site.transport, site.front.port) as connection:
        with frozen(site.master):
            files, taken = shared_files(site), site.front.metric("relay_requests")
            connection.send(request.message)
            site.front.wait_until("a relay", lambda: site.front.metric("relay_requests") > taken)
            assert shared_files(site) == files
        assert request.describe(connection.receive()) == "accepted"
    assert shared_files(site) != files


@pytest.mark.parametrize(
    ("release", "transport"),
    [
        pytest.param(*pair, marks=slow_unless(pair == ("3006.30", "tcp")))
        for pair in [("3006.30", "tcp"), ("3007.17", "ws"), ("3008.7", "zeromq")]
    ],
)
def test_shadow_then_pass_then_answer(make_site, release, transport):
    site = make_site(release, transport)
    for setting, pattern in (("autosign_file", "trusted-*"), ("autoreject_file", "shunned-*")):
        (site.root / setting).write_text(pattern)
        site.configure(**{setting: site.root / setting})
    front = site.front
    front.config.write_text('mode = "shadow"')
    site.start_master()
    front.start().wait_for_log(f'salt="{release}"')

    minion = site.admit(site.minion())
    assert_ordinary_cases(site)
    assert_only_the_master_writes(site)
    assert front.metric("shadow_disagreements_total") == 0, front.log()
    assert len(site.bus.events("salt/auth", id="new")) == 1, "the master's event, and no other"

    # A rule that only saltgate has shows that it does compare.
    front.reload(mode="shadow", auto_accept=True)
    assert site.sign_in("disputed") == "pending"
    assert front.metric("shadow_disagreements_total") == 1

    front.reload(mode="pass", auto_accept=True)
    assert site.sign_in("undisputed") == "pending"
    assert front.metric("shadow_disagreements_total") == 1
    assert site.call(minion, "test.ping") is True
    assert front.metric("replies_built_total") == 0
    passed = front.sign_ins("passed")
    assert passed > len(CASES)

    # saltgate takes over the sessions and keys that the master made.
    front.reload(mode="answer")
    assert_ordinary_cases(site)
    accepted = front.sign_ins("accepted")
    site.master.key("-d", "known", "-y")
    site.master.wait_until("a rotation", lambda: site.bus.events("key", rotate_aes_key=True))
    site.reach(minion)
    assert front.sign_ins("accepted") > accepted
    assert front.sign_ins("passed") == passed


def assert_passes_and_jobs_run(site, reason):
    site.front.wait_for_log(reason)
    minion = site.admit(site.minion())
    assert site.call(minion, "pillar.items") == {}
    assert site.front.metric("answering") == 0
    assert site.front.sign_ins("passed") >= 2
    assert site.front.metric("replies_built_total") == 0
    assert site.front.relayed("return") > 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shadow", "pass"])
def test_the_mode_flag(make_site, mode):
    site = make_site("3007.17")
    site.start_master()
    site.front.start("--mode", mode)
    assert_passes_and_jobs_run(site, f'mode="{mode}" salt="3007.17"')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "setting", "value"),
    [("3006.30", "max_minions", 100), ("3008.7", "auth_mode", 2)],
)
def test_a_setting_that_cannot_be_honoured(make_site, release, setting, value):
    site = make_site(release, **{setting: value})
    site.start_master()
    site.front.start()
    assert_passes_and_jobs_run(site, setting)


@pytest.mark.slow
def test_a_missing_engine(make_site):
    site = make_site("3007.17", "tcp")
    site.front.command("salt-setup", "--undo", "-y")
    site.configure(ret_port=free_port())
    site.start_master()
    site.front.start()
    assert_passes_and_jobs_run(site, "the engine does not answer")
