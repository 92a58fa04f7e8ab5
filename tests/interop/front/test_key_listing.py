"""saltgate's quicker listing of keys, in a real master."""

import json

import pytest

from support.process import run
from support.releases import program

LIST = """
import json, sys, salt.cache, salt.config
opts = salt.config.master_config(sys.argv[1])
cache = salt.cache.Cache(opts, driver=opts["keys.cache_driver"])
print(json.dumps({
    "file": cache.modules["localfs_key.list_all"].func.__code__.co_filename,
    "states": cache.list_all("keys"),
    "texts": cache.list_all("keys", include_data=True),
    "names": sorted(cache.list("keys")),
}))
"""


def listing(site):
    done = run(program(site.release, "python"), "-c", LIST, site.root / "master")
    return json.loads(done.stdout)


@pytest.mark.parametrize("release", ["3008.7", pytest.param("3008.6", marks=pytest.mark.slow)])
def test_it_lists_what_salt_lists_and_undo_removes_it(make_site, release):
    site = make_site(release)
    pki = site.master.pki_dir
    for folder, names in {
        "minions": ["web1", "twice", ".hidden", "back\\slash", "naïve"],
        "minions_pre": ["twice", "new"],
        "minions_rejected": ["bad"],
    }.items():
        (pki / folder).mkdir()
        for name in names:
            (pki / folder / name).write_text(f"the key of {name}")
    (pki / "minions/folder").mkdir()
    (pki / "minions/link").symlink_to("web1")
    stock = listing(site)
    assert set(stock["states"]) == {"web1", "twice", "naïve", "new", "bad"}

    site.front.command("salt-setup", "--key-listing", "fast", "-y")
    assert "Nothing to change" in site.front.command("salt-setup", "-y").stdout
    assert listing(site) == stock | {"file": str(site.root / "saltgate/cache/localfs_key.py")}
    site.front.command("salt-setup", "--key-listing", "stock", "-y")
    assert listing(site) == stock
    site.front.command("salt-setup", "--key-listing", "fast", "-y")
    site.front.command("salt-setup", "--undo", "-y")
    assert listing(site) == stock
    assert not (site.root / "saltgate").exists()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["3006.30", "3008.6", "3008.7"])
def test_a_master_with_it_makes_its_own_key_and_runs_jobs(make_site, release):
    site = make_site(release)
    site.front.command("salt-setup", "--key-listing", "fast", "-y")
    minion = site.start().admit(site.minion())
    assert site.call(minion, "test.ping") is True
    assert (site.master.pki_dir / "master.pub").exists()
    site.assert_saltgate_answered()
    assert "localfs_key" not in site.master.log()
