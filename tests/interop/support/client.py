"""A sign-in client that shares no code with saltgate or Salt, and checks every reply."""

import base64
import hashlib
import os

import msgpack
import zmq
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding

from support.keys import load_public, public_pem
from support.process import PATIENCE

# As a field's value: leave the field out.
ABSENT = object()

SILENCE = "silence"


def hash_named(algorithm):
    name = str(algorithm).rpartition("-")[2]
    return getattr(hashes, name if name in {"SHA224", "SHA256", "SHA384", "SHA512"} else "SHA1")()


def signature_padding(algorithm):
    if str(algorithm).startswith("PSS-"):
        return padding.PSS(padding.MGF1(hash_named(algorithm)), padding.PSS.MAX_LENGTH)
    return padding.PKCS1v15()


def oaep(algorithm):
    return padding.OAEP(padding.MGF1(hash_named(algorithm)), hash_named(algorithm), None)


def without_absent(fields):
    return {name: value for name, value in fields.items() if value is not ABSENT}


def unpack(data):
    """Decode a map with text keys. Values stay bytes, since Salt sends binary as str."""
    return msgpack.unpackb(
        data, raw=True, object_pairs_hook=lambda pairs: {k.decode(): v for k, v in pairs}
    )


class Connection:
    def __init__(self, port, host="127.0.0.1"):
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.linger = 0
        self.socket.connect(f"tcp://{host}:{port}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def exchange(self, message, timeout=PATIENCE):
        """Send one message and return the decoded reply, or None if none comes."""
        self.send(message)
        return self.receive(timeout)

    def send(self, message):
        self.socket.send(msgpack.packb(message, use_bin_type=False))

    def receive(self, timeout=PATIENCE):
        return unpack(self.socket.recv()) if self.socket.poll(timeout * 1000) else None


class SignIn:
    """One request. `fields` replace those that a current minion would send."""

    def __init__(self, master_pem, minion_id, key, version=3, **fields):
        self.master_pem = master_pem
        self.master = load_public(master_pem)
        self.key = key
        self.secret = base64.b64encode(os.urandom(56))
        self.token_decrypts = "token" not in fields
        self.load = without_absent(
            {
                "cmd": "_auth",
                "id": minion_id,
                "nonce": os.urandom(16).hex(),
                "enc_algo": "OAEP-SHA1",
                "sig_algo": "PKCS1v15-SHA1",
                "token": self.master.encrypt(self.secret, oaep(fields.get("enc_algo"))),
                "pub": public_pem(key).strip(),
                **fields,
            }
        )
        self.message = without_absent({"enc": "clear", "load": self.load, "version": version})

    def send(self, connection, timeout=PATIENCE):
        return self.describe(connection.exchange(self.message, timeout))

    def describe(self, reply):
        """Verify a reply and name it: `accepted`, `pending`, `unsigned refused`, `bad load`..."""
        if reply is None:
            return SILENCE
        if isinstance(reply, bytes):
            return reply.decode(errors="replace")
        if reply["enc"] == b"pub":
            return f"unsigned {self.verdict(reply)}"
        assert reply["enc"] == b"clear"
        if isinstance(reply["load"], dict):
            return f"unsigned {self.verdict(reply['load'])}"
        name = self.load.get("sig_algo")
        self.master.verify(reply["sig"], reply["load"], signature_padding(name), hash_named(name))
        load = unpack(reply["load"])
        assert load["nonce"].decode() == self.load["nonce"]
        return self.verdict(load)

    def verdict(self, load):
        if "ret" not in load:
            self.verify_accept(load)
            return "accepted"
        assert set(load) <= {"ret", "nonce"}, "only an accept may carry secrets"
        if isinstance(load["ret"], bool):
            return "pending" if load["ret"] else "refused"
        return load["ret"].decode()

    def verify_accept(self, load):
        def decrypt(field):
            return self.key.decrypt(load[field], oaep(self.load.get("enc_algo")))

        assert load["enc"] == b"pub"
        assert load["pub_key"].decode() == self.master_pem.strip()
        assert isinstance(load["publish_port"], int)
        aes, session = decrypt("aes"), decrypt("session")
        assert aes != session
        self.publish_key = aes
        assert [len(base64.b64decode(text, validate=True)) for text in (aes, session)] == [56, 56]
        self.verify_x931(load["sig"], hashlib.sha256(aes).hexdigest().encode())
        if self.token_decrypts:
            assert decrypt("token") == self.secret
        else:
            assert "token" not in load

    def verify_x931(self, signature, message):
        numbers = self.master.public_numbers()
        size = self.master.key_size // 8
        assert len(signature) == size
        padded = b"\x6b".ljust(size - len(message) - 2, b"\xbb") + b"\xba" + message + b"\xcc"
        opened = pow(int.from_bytes(signature), numbers.e, numbers.n)
        assert int.from_bytes(padded) in (opened, numbers.n - opened)
