"""Sign-ins whose bytes are made beforehand, for what loadgen cannot send. No reply is checked."""

import asyncio
import base64
import hashlib
import json
import random
import time
from collections.abc import Iterable, Iterator

import msgpack
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from harness.process import LOOPBACK

SPKI = serialization.PublicFormat.SubjectPublicKeyInfo


class Minion:
    """It has a public key to which nobody has the secret."""

    def __init__(self, number: int) -> None:
        modulus = random.Random(number).getrandbits(2048) | 1 << 2047 | 1
        key = rsa.RSAPublicNumbers(65537, modulus).public_key()
        self.id, self.pem = f"web{number}", key.public_bytes(serialization.Encoding.PEM, SPKI)
        der = key.public_bytes(serialization.Encoding.DER, SPKI)
        self.audience = f"saltgate:{hashlib.sha256(der).hexdigest()}"

    def request(self, pin: str | None = None, proof: str | None = None) -> bytes:
        """On Salt's TCP transport. `pin` is the master key that it knows, as PEM."""
        load: dict[str, object] = {"cmd": "_auth", "id": self.id, "pub": self.pem, "nonce": "0"}
        if pin:
            master = serialization.load_pem_public_key(pin.encode())
            assert isinstance(master, rsa.RSAPublicKey)
            oaep = padding.OAEP(padding.MGF1(hashes.SHA1()), hashes.SHA1(), None)
            load["token"] = master.encrypt(b"t" * 76, oaep)
        if proof:
            load["autosign_grains"] = {"saltgate_proof": proof}
        body = {"enc": "clear", "load": load, "version": 3}
        return bytes(msgpack.packb({"head": {"mid": 1}, "body": body}))


class Issuer:
    def __init__(self) -> None:
        self.key = rsa.generate_private_key(65537, 2048)

    def key_set(self) -> str:
        modulus = self.key.public_key().public_numbers().n.to_bytes(256, "big")
        return json.dumps({"keys": [{"kty": "RSA", "n": encode(modulus), "e": "AQAB"}]})

    def proof(self, minion: Minion) -> str:
        claims = {"iss": "i", "aud": minion.audience, "exp": 2**32, "name": minion.id, "of": "us"}
        text = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "RS256"}, claims))
        return f"{text}.{encode(self.key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def send(port: int, requests: Iterable[bytes], in_flight: int, pause: float = 0) -> list[float]:
    """Gives the seconds that each took."""
    times: list[float] = []

    async def connection(waiting: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        for request in waiting:
            start, replies = time.perf_counter(), msgpack.Unpacker(raw=True)
            writer.write(request)
            while next(replies, None) is None:
                replies.feed(await reader.read(8192) or b"\xc1")
            times.append(time.perf_counter() - start)
            if pause:
                await asyncio.sleep(pause)
        writer.close()

    async def all_connections() -> None:
        waiting = iter(requests)
        await asyncio.gather(*(connection(waiting) for _ in range(in_flight)))

    asyncio.run(all_connections())
    return times
