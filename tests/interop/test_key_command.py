"""`saltgate key` prints and changes what `salt-key` does, given the same keys."""

import base64
import json
import shlex
import stat

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from support.keys import load_public, private_key, private_pem, public_pem
from support.releases import RELEASES, slow_unless

STORED = {
    "accepted": ["web1", "web10", "web2", "Zeta"],
    "pending": ["db1", "db2", "web3"],
    "rejected": ["old1", "web4"],
    "denied": ["lone1"],
}

LISTINGS = [
    *("", "-L", "-l acc", "-l pre", "-l un", "-l rej", "-l den", "-l all"),
    *("-p web1", "-p 'web*'", "-P", "-f web1", "-f db1,old1", "-f nobody", "-F"),
]
JSON_LISTINGS = [
    f"{flags} --out=json" for flags in ("-L", "-l acc", "-p db1", "-P", "-f 'w*'", "-F")
]
CHANGES = [
    *("-a db1 -y", "-a 'db*' -y", "-a db1,web3 -y", "-a nobody -y", "-a old1 -y", "-A -y"),
    *("-a old1 --include-rejected -y", "-a lone1 --include-denied -y", "-A --include-all -y"),
    *("-r db1 -y", "-r web1 -y", "-R -y", "-r 'web*' --include-accepted -y"),
    *("-r lone1 --include-denied -y", "-r nobody --include-all -y"),
    *("-d web1 -y", "-d 'web*' -y", "-d nobody -y", "-D -y", "-a db1 -y --out=json"),
]
# Flags, and the answer typed at the prompt.
PROMPTS = [("-a db1", "\n"), ("-a db1", "n\n"), ("-d db1", "\n"), ("-d db1", "y\n")]


def commands():
    plain = [(flags, "") for flags in LISTINGS + JSON_LISTINGS + CHANGES]
    for release in RELEASES:
        for flags, answer in plain + PROMPTS:
            # 3008.7 prints fingerprints that no minion accepts, and other local file names.
            if release >= "3008" and flags.startswith(("-f", "-F")):
                continue
            name = f"{release} {flags} {answer!r}" if answer else f"{release} {flags}"
            marks = slow_unless(release == RELEASES[0])
            yield pytest.param(release, flags, answer, id=name, marks=marks)


def stocked(master):
    key = private_key("master")
    (master.pki_dir / "master.pem").touch(0o600)
    (master.pki_dir / "master.pem").write_text(private_pem(key))
    (master.pki_dir / "master.pub").write_text(public_pem(key))
    for state, names in STORED.items():
        for name in names:
            master.keys.put(state, name, public_pem(private_key(name)).strip())
    return master


def readable(flags, output):
    """Drop the two orders that differ: of JSON keys, and of the lines that confirm changes."""
    if flags in JSON_LISTINGS:
        return json.loads(output)
    plan, *confirmations = output.split("Key for minion ")
    return plan, sorted(confirmations)


def key_files(server):
    return {entry: text.strip() for entry, text in server.keys.listing().items()}


@pytest.mark.parametrize(("release", "flags", "answer"), list(commands()))
def test_same_output_and_same_keys(gate, make_master, release, flags, answer):
    master = stocked(make_master(release))
    gate.import_from(master.pki_dir)

    theirs = master.key(*shlex.split(flags), stdin=answer)
    ours = gate.key(*shlex.split(flags), stdin=answer)

    assert readable(flags, ours.stdout) == readable(flags, theirs.stdout)
    assert key_files(gate) == key_files(master)


def test_gen_keys_makes_the_same_kind_of_pair(gate, make_master, tmp_path):
    def pair_from(tool, folder):
        folder.mkdir()
        tool.key("--gen-keys=web1", f"--gen-keys-dir={folder}", "--keysize=3072")
        private, public = folder / "web1.pem", folder / "web1.pub"
        key = serialization.load_pem_private_key(private.read_bytes(), None)
        assert load_public(public.read_text()) == key.public_key()
        armour = [path.read_text().splitlines()[0] for path in (private, public)]
        return key.key_size, armour, stat.S_IMODE(private.stat().st_mode) & 0o077

    theirs = pair_from(make_master(RELEASES[0]), tmp_path / "theirs")
    assert pair_from(gate, tmp_path / "ours") == theirs


def test_gen_signature_writes_the_same_signature(gate, make_master, tmp_path):
    master = stocked(make_master(RELEASES[0]))
    gate.import_from(master.pki_dir)
    signer = tmp_path / "signer.pem"
    signer.touch(0o600)
    signer.write_text(private_pem(private_key("signer")))

    signatures = []
    for tool in (gate, master):
        tool.key("--gen-signature", f"--priv={signer}", f"--pub={master.pki_dir}/master.pub")
        signatures.append((tool.pki_dir / "master_pubkey_signature").read_text())

    assert signatures[0] == signatures[1]
    signed = master.public_pem().strip().encode()
    expected = private_key("signer").sign(signed, padding.PKCS1v15(), hashes.SHA1())
    assert base64.b64decode(signatures[0]) == expected
