"""Runs under Salt's own Python, and prints the microseconds that its master's code takes to open a
known minion's small request and seal the reply. The work is that of benches/requests.rs.

It calls only the steps that unpack, decrypt, check the `tok`, encrypt and pack. Salt's event loop
and its other checks are left out, in Salt's favour. The only argument is an empty folder.
"""

import statistics
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import salt.channel.server
import salt.config
import salt.crypt
import salt.payload
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from salt.utils.rsax931 import RSAX931Signer

MINIONS = 100
ROUNDS = 9
REQUESTS_IN_A_ROUND = 1000


def enrol(folder: Path, ids: list[str]) -> bytes:
    """Accept one key for every id, and give its `tok`."""
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    for name in ("minions", "sessions"):
        (folder / name).mkdir()
    for minion in ids:
        (folder / "minions" / minion).write_bytes(public)
    plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    return bytes(RSAX931Signer(key.private_bytes(pem, *plain)).sign(b"salt"))


def request(channel: Any, minion: str, token: bytes) -> bytes:
    load = {
        **{"cmd": "_return", "id": minion, "fun": "test.ping", "jid": "20260101000000000001"},
        **{"return": True, "retcode": 0, "success": True},
        **{"tok": token, "nonce": uuid.uuid4().hex, "ts": int(time.time())},
    }
    sealed = salt.crypt.Crypticle(channel.opts, channel.session_key(minion)).dumps(load)
    algorithms = {"enc_algo": "OAEP-SHA1", "sig_algo": "PKCS1v15-SHA1"}
    envelope = {"enc": "aes", "load": sealed, "version": 3, "id": minion, **algorithms}
    return bytes(salt.payload.dumps(envelope))


def answer(channel: Any, packed: bytes) -> None:
    payload = channel._decode_payload(salt.payload.loads(packed), 3)
    if not channel.validate_token(payload, required=True):
        sys.exit("Salt refused the tok")
    crypticle = salt.crypt.Crypticle(channel.opts, channel.session_key(payload["id"]))
    salt.payload.dumps(crypticle.dumps(True, payload["load"]["nonce"]))


def main() -> None:
    folder, ids = Path(sys.argv[1]), [f"web{number}" for number in range(MINIONS)]
    token = enrol(folder, ids)
    # Its constructor would make a master key and dial the event bus.
    channel = object.__new__(salt.channel.server.ReqServerChannel)
    channel.opts = {**salt.config.DEFAULT_MASTER_OPTS, "pki_dir": str(folder)}
    channel.opts["cachedir"], channel.sessions = str(folder), {}
    rounds = []
    for _ in range(ROUNDS):
        requests = [request(channel, ids[n % MINIONS], token) for n in range(REQUESTS_IN_A_ROUND)]
        start = time.perf_counter()
        for packed in requests:
            answer(channel, packed)
        rounds.append((time.perf_counter() - start) * 1e6 / len(requests))
    print(statistics.median(rounds))


if __name__ == "__main__":
    main()
