"""Less usual masters and minions, once each, through saltgate."""

import getpass
import os
import pwd
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from support.certificates import Authority
from support.keys import private_key, public_pem
from support.process import Daemon, free_port, run
from support.releases import RELEASES, program
from support.site import DEFAULT, Site, edit_settings

pytestmark = pytest.mark.slow


def assert_works(site, minion):
    (site.root / "pillar/top.sls").write_text("base: {'*': [common]}")
    (site.root / "pillar/common.sls").write_text("colour: green")
    (site.root / "states/note").write_text("from the master")
    assert "colour" in site.call(minion, "pillar.items")
    assert site.call(minion, "cp.get_file_str", "salt://note") == "from the master"
    site.assert_saltgate_answered()


def assert_follows_a_rotation(site, minion):
    site.master.keys.put("accepted", "doomed", public_pem(private_key("visitor")))
    accepted = site.front.sign_ins("accepted")
    site.front.command("key", "-d", "doomed", "-y")
    site.master.wait_until("a rotation", lambda: site.bus.events("key", rotate_aes_key=True))
    site.reach(minion)
    assert site.front.sign_ins("accepted") > accepted


@pytest.mark.parametrize(
    ("release", "transport"), [("3006.30", "tcp"), ("3008.7", "tcp"), ("3008.7", "ws")]
)
def test_tls_with_client_certificates(make_site, tmp_path, release, transport):
    authority = Authority(tmp_path, "authority")
    strict = {"ca_certs": authority.path, "cert_reqs": "CERT_REQUIRED"}
    # Under TLS, a 3008 master cannot reach its own worker pools.
    settings = {"ssl": authority.issue("server") | strict, "worker_pools_enabled": False}
    site = make_site(release, transport, **settings).start()

    assert_works(site, site.admit(site.minion(ssl=authority.issue("client") | strict)))

    front = site.front
    assert front.metric("closed_connections_total", cause="tls") == 0
    site.minion("uncertified", ssl=strict).start()
    front.wait_until("a refusal", lambda: front.metric("closed_connections_total", cause="tls"))
    assert [name for _, name in site.master.keys.listing()] == ["web1"]


@pytest.mark.parametrize(
    ("master", "minion", "transport", "protocol"),
    [
        ("3008.7", "3006.30", "zeromq", 3),
        ("3008.7", "3007.17", "tcp", 3),
        ("3008.7", "3006.9", "zeromq", 2),
        ("3006.30", "3006.9", "tcp", 2),
    ],
)
def test_a_minion_older_than_its_master(make_site, master, minion, transport, protocol):
    site = make_site(master, transport, minimum_auth_version=protocol).start()
    older = site.admit(site.minion(release=minion))
    assert site.call(older, "test.version") == minion
    assert_works(site, older)
    assert_follows_a_rotation(site, older)


# Left to its defaults, 3008 has one pool of five workers for everything.
SPLIT_POOLS = {
    "auth": {"worker_count": 1, "commands": ["_auth"]},
    "default": {"worker_count": 2, "commands": ["*"]},
}


@pytest.mark.parametrize(
    ("transport", "pools"),
    [("zeromq", DEFAULT), ("tcp", DEFAULT), ("zeromq", SPLIT_POOLS)],
    ids=["zeromq-default", "tcp-default", "zeromq-split"],
)
def test_worker_pools(make_site, transport, pools):
    site = make_site("3008.7", transport, worker_threads=DEFAULT, worker_pools=pools).start()
    assert_works(site, site.admit(site.minion()))


@pytest.mark.parametrize("release", RELEASES)
def test_master_sign_pubkey(make_site, release):
    site = make_site(release, master_sign_pubkey=True, auto_accept=True).start()
    minion = site.minion(verify_master_pubkey_sign=True, always_verify_signature=True)
    shutil.copy(site.root / "pki/master_sign.pub", minion.pki_dir)
    # Only a good signature makes a minion give up the key that it knows.
    minion.cached_master_key.write_text(public_pem(private_key("former master")))
    site.wait_for_start(minion.start())
    site.reach(minion)
    assert site.front.sign_ins("bad_token") > 0, "its token was for the former key"
    assert_follows_a_rotation(site, minion)
    assert_works(site, minion)
    assert minion.cached_master_key.read_text().strip() == site.master.public_pem().strip()


def test_without_rotation_a_removed_minion_still_reads_jobs(make_site):
    """It is the rotation that shuts a minion out, and `rotate_aes_key` turns that off."""
    site = make_site("3006.30", rotate_aes_key=False).start()
    minion = site.admit(site.minion())
    site.master.keys.put("accepted", "bystander", public_pem(private_key("bystander")))

    site.front.command("key", "-d", minion.id, "-y")
    # Several times as long as saltgate and the master take to rotate.
    time.sleep(10)
    site.publish("*", "file.touch", site.root / "ran", kind="compound")

    minion.wait_until("the job run", (site.root / "ran").exists)
    assert site.bus.events("key", rotate_aes_key=True) == []


def python_for_anyone(release, folder):
    """A command that runs Salt from a copy, since it may be installed in root's home."""
    python = program(release, "python")
    script = "import os, site; print(os.path.dirname(os.__file__), site.getsitepackages()[0])"
    library, packages = map(Path, run(python, "-c", script).stdout.split())
    copy = folder / "lib" / library.name
    unwanted = shutil.ignore_patterns("test", "site-packages", "pip")
    for source, target in ((library, copy), (packages, copy / "site-packages")):
        link = source.stat().st_dev == folder.stat().st_dev and source.stat().st_uid == os.geteuid()
        shutil.copytree(source, target, False, unwanted, os.link if link else shutil.copy2)
    return "env", f"PYTHONHOME={folder}", python.resolve()


@pytest.mark.parametrize("release", ["3006.30", "3008.7"])
def test_a_master_that_is_not_root(release):
    user = pwd.getpwnam("nobody" if os.geteuid() == 0 else getpass.getuser())
    # Nobody else may enter pytest's own folders.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "site").mkdir()
        with Site(folder / "site", release, user=user.pw_name) as site:
            # As Salt's packages leave them.
            (site.root / "var/log/salt").mkdir(parents=True)
            for owned in ("pki", "cache", "var/log/salt"):
                os.chown(site.root / owned, user.pw_uid, user.pw_gid)
            site.front.start()
            site.launcher = python_for_anyone(release, folder)
            site.start_master()
            site.front.wait_until_answering()
            minion = site.admit(site.minion())

            assert_works(site, minion)
            assert_follows_a_rotation(site, minion)
            assert site.sign_in("second") == "pending"
            site.front.command("key", "-a", "second", "-y")
            assert site.sign_in("second") == "accepted"

            written = [*site.root.glob("cache/sessions/*"), *site.root.glob("pki/minions/*")]
            assert [path.stat().st_uid for path in written] == [user.pw_uid] * 4
            for daemon in (site.master, site.front):
                status = Path(f"/proc/{daemon.process.pid}/status").read_text()
                assert f"Uid:\t{user.pw_uid}\t{user.pw_uid}\t" in status


# Set up like this, a 3008.7 syndic forwards no job, with or without saltgate.
@pytest.mark.parametrize("release", ["3006.30", "3007.17"])
def test_a_syndic(make_site, release):
    publish_port = free_port()
    top = make_site(release, order_masters=True, auto_accept=True, publish_port=publish_port)
    lower = make_site(
        release, auto_accept=True, syndic_master="127.0.0.1", syndic_master_port=top.front.port
    )
    top.start()
    minion = lower.start().minion().start()
    # A syndic reads a minion's settings from beside its master's, and would take that one's port.
    shutil.copy(minion.root / "minion", lower.root)
    folders = {
        "root_dir": lower.root,
        "pki_dir": lower.root / "syndic",
        "sock_dir": lower.root / "s",
    }
    edit_settings(lower.root / "minion", id="syndic", publish_port=publish_port, **folders)
    syndic = lower.own(Daemon(lower.root / "syndic.log"))
    syndic.spawn(program(release, "salt-syndic"), "-c", lower.root)
    syndic.wait_until("its sign-in", lambda: top.front.sign_ins("accepted"))
    lower.wait_for_start(minion)

    top.reach(minion)

    assert top.call(minion, "test.echo", "from the top") == "from the top"
    assert [name for _, name in top.master.keys.listing()] == ["syndic"]
    top.assert_saltgate_answered()
    lower.assert_saltgate_answered()


@pytest.mark.parametrize("release", ["3006.30", "3008.7"])
def test_two_masters_with_failover(make_site, release):
    hosts = ["127.0.0.2", "127.0.0.3"]
    # A minion takes one request port for all its masters.
    shared = {"ret_port": free_port(), "publish_port": free_port(), "auto_accept": True}
    first, second = (make_site(release, interface=host, **shared) for host in hosts)
    first.start()
    shutil.copytree(first.root / "pki", second.root / "pki", dirs_exist_ok=True)
    second.start()
    minion = first.minion(
        master=hosts,
        master_type="failover",
        master_alive_interval=2,
        retry_dns=0,
        auth_tries=1,
        publish_port=shared["publish_port"],
    )
    first.wait_for_start(minion.start())
    first.reach(minion)
    assert_works(first, minion)
    assert second.front.metric("sign_in_requests_total") == 0

    # Its saltgate stays up, and must not keep the minion from moving on.
    first.stop_master()

    second.front.wait_for_sign_ins("accepted")
    second.reach(minion)
    second.assert_saltgate_answered()
