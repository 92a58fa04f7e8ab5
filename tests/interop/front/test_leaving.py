"""What works on a master alone also works with saltgate in front of it."""

import json
import os

from support.client import Connection, SignIn
from support.keys import private_key, public_pem
from support.releases import each_release


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o644)
    return path


@each_release("3006.30")
def test_odd_folders_rules_and_settings_give_the_masters_own_answers(make_site, release):
    site = make_site(release, include="master.d/*")
    root, key = site.root, private_key("visitor")
    write(root / "pki/checkout/in-folder", public_pem(key))
    (root / "pki/minions").symlink_to(root / "pki/checkout")
    (root / "pki/minions/linked").symlink_to(write(root / "repo/linked", public_pem(key)))
    # Only root can give a file to Foreman's user.
    os.chown(write(root / "grains/autosign_key", "from-foreman\n"), os.geteuid() or 4321, -1)
    write(root / "sign", "app*\n(?i:db)\\d+\n")
    site.configure(autosign_grains_dir=root / "grains")
    write(root / "master.d/twice.conf", "timeout: 1\nauto_accept: True\ntimeout: 2\n")
    write(root / "master.d/README", "Drop-ins go here.\nNote: each is YAML: take care\n")
    # Only Salt can read this one, and it says where the autosign file is.
    deep = f"x: {'[' * 100}{']' * 100}\nautosign_file: {root}/sign\ntransport: zeromq"
    write(root / "master.d/deep.conf", deep)
    site.start()

    # Salt 3008 takes a linked key file for no key.
    expected = {"in-folder": "accepted", "linked": "pending" if release >= "3008" else "accepted"}
    assert {name: site.sign_in(name) for name in expected} == expected
    grains = {"autosign_key": "from-foreman"}
    assert [site.sign_in("app1"), site.sign_in("host1", autosign_grains=grains)] == ["accepted"] * 2
    passed = site.front.sign_ins("passed")
    assert passed == (release >= "3008")
    assert [site.sign_in("DB1"), site.sign_in("other1")] == ["accepted", "pending"]
    assert site.sign_in("DB1") == "accepted"
    assert site.front.sign_ins("passed") == passed + 2
    assert "line 2: only Python" in site.front.command("status").stdout
    assert all(name in site.front.log() for name in ("twice.conf", "README", "deep.conf"))

    status = json.loads(site.front.command("status", "--json").stdout)
    port = status["master"]["address"].split(":")[-1]
    expected |= {"app2": "accepted", "DB2": "accepted", "other2": "pending", "host2": "accepted"}
    for name, answer in expected.items():
        fields = {"autosign_grains": grains} if name == "host2" else {}
        with Connection(int(port)) as direct:
            assert SignIn(site.master.public_pem(), name, key, **fields).send(direct) == answer
