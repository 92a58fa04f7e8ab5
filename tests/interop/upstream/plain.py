"""Salt's wire and saltgate's control socket, with the standard library alone.

The ciphers are written out because that library has none. They are for tests only.
"""

import base64
import functools
import hashlib
import hmac
import io
import json
import operator
import os
import socket
import struct

PATIENCE = 120


class ControlError(Exception):
    """Its arguments are the error's code and text."""


class Control:
    def __init__(self, path):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE)
            connection.connect(str(path))
            self.lines = connection.makefile("rw")

    def ask(self, command, **arguments):
        print(json.dumps({"version": 1, "command": command, **arguments}), file=self.lines)
        self.lines.flush()
        return self.next()

    def next(self):
        reply = json.loads(self.lines.readline())
        if "error" in reply:
            raise ControlError(reply["code"], reply["error"])
        return reply

    def close(self):
        self.lines.close()


class ZeroMq:
    """One end of a ZMTP 3 connection."""

    def __init__(self, connection, kind):
        self.connection, self.input = connection, connection.makefile("rb")
        connection.sendall(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x00NULL".ljust(64, b"\0"))
        self.input.read(64)
        self.send(b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind, flags=4)

    def send(self, body, flags=0):
        self.connection.sendall(bytes([flags | 2]) + len(body).to_bytes(8) + body)

    def send_routed(self, body):
        self.send(b"", flags=1)
        self.send(body)

    def __iter__(self):
        while flags := self.input.read(1):
            body = self.input.read(int.from_bytes(self.input.read(8 if flags[0] & 2 else 1)))
            # Neither a command nor a routing frame.
            if not flags[0] & 5:
                yield body


def pack(value):
    match value:
        case None | bool():
            return {None: b"\xc0", False: b"\xc2", True: b"\xc3"}[value]
        case int():
            return b"\xd3" + value.to_bytes(8, signed=True)
        case str():
            return b"\xdb" + len(value.encode()).to_bytes(4) + value.encode()
        case bytes():
            return b"\xc6" + len(value).to_bytes(4) + value
        case list():
            return b"\xdd" + len(value).to_bytes(4) + b"".join(map(pack, value))
    return b"\xdf" + len(value).to_bytes(4) + b"".join(pack(k) + pack(v) for k, v in value.items())


def unpack(packed):
    read = io.BytesIO(packed).read

    def value():
        (marker,) = read(1)

        def size(fixed, first, narrowest):
            if marker < 0xC0:
                return marker - fixed
            return int.from_bytes(read(narrowest << (marker - first)))

        if marker < 0x80 or marker >= 0xE0:
            return int.from_bytes([marker], signed=True)
        if marker < 0x90 or marker >= 0xDE:
            return {value(): value() for _ in range(size(0x80, 0xDE, 2))}
        if marker < 0xA0 or marker >= 0xDC:
            return [value() for _ in range(size(0x90, 0xDC, 2))]
        if marker < 0xC0 or marker >= 0xD9:
            data = read(size(0xA0, 0xD9, 1))
            # Salt also puts ciphertext in a str.
            return data.decode() if data.decode(errors="replace").encode() == data else data
        if 0xC4 <= marker <= 0xC6:
            return read(size(None, 0xC4, 1))
        if 0xCA <= marker <= 0xD3:
            form = struct.Struct(">" + "fdBHIQbhiq"[marker - 0xCA])
            return form.unpack(read(form.size))[0]
        return {0xC0: None, 0xC2: False, 0xC3: True}[marker]

    return value()


def xor(left, right):
    return bytes(map(operator.xor, left, right))


@functools.cache
def times(left, right):
    """The product in AES's field."""
    doubled = left << 1 ^ (0x11B if left & 0x80 else 0)
    return (left if right & 1 else 0) ^ times(doubled, right >> 1) if right else 0


def substitution(byte):
    inverse = functools.reduce(times, [byte] * 254)
    spread = inverse ^ inverse << 1 ^ inverse << 2 ^ inverse << 3 ^ inverse << 4
    return (spread ^ spread >> 8) & 0xFF ^ 0x63


BOX = bytes(map(substitution, range(256)))
INVERSE_BOX = bytes(map(BOX.index, range(256)))


def mix_columns(block, factors):
    def mixed(at):
        column = (block[at & 12 | (at + step) & 3] for step in range(4))
        return functools.reduce(operator.xor, map(times, column, factors))

    return bytes(map(mixed, range(16)))


class Crypticle:
    """Salt's AES-192-CBC and HMAC-SHA256, under a key string."""

    def __init__(self, key):
        key = base64.b64decode(key)
        words, self.tag_key = key[:24], key[24:]
        for step in range(8):
            word = xor((words[-3:] + words[-4:-3]).translate(BOX), [1 << step, 0, 0, 0])
            for _ in range(6):
                word = xor(word, words[-24:-20])
                words += word
        self.rounds = [words[at : at + 16] for at in range(0, 13 * 16, 16)]

    def seal(self, value, nonce=""):
        plain = b"pickle::" + nonce.encode() + pack(value)
        padding = 16 - len(plain) % 16
        plain += bytes([padding]) * padding
        sealed = os.urandom(16)
        for at in range(0, len(plain), 16):
            sealed += self._encrypt(xor(plain[at : at + 16], sealed[-16:]))
        return sealed + hmac.digest(self.tag_key, sealed, "sha256")

    def fits(self, sealed):
        return hmac.compare_digest(hmac.digest(self.tag_key, sealed[:-32], "sha256"), sealed[-32:])

    def open(self, sealed, nonce=""):
        assert self.fits(sealed)
        blocks = (self._decrypt(sealed[at : at + 16]) for at in range(16, len(sealed) - 32, 16))
        plain, prefix = xor(b"".join(blocks), sealed), b"pickle::" + nonce.encode()
        assert plain.startswith(prefix)
        return unpack(plain[len(prefix) : -plain[-1]])

    def _encrypt(self, block):
        for number, key in enumerate(self.rounds[:-1]):
            block = xor(mix_columns(block, (2, 3, 1, 1)) if number else block, key)
            block = bytes(BOX[block[at * 5 % 16]] for at in range(16))
        return xor(block, self.rounds[-1])

    def _decrypt(self, block):
        block = xor(block, self.rounds[-1])
        for number in reversed(range(12)):
            block = xor((INVERSE_BOX[block[at * 13 % 16]] for at in range(16)), self.rounds[number])
            block = mix_columns(block, (14, 11, 13, 9)) if number else block
        return block


def der_integers(data):
    while data:
        start = 2 + (data[1] - 0x80 if data[1] > 0x80 else 0)
        end = start + (int.from_bytes(data[2:start]) if start > 2 else data[1])
        if data[0] == 2:
            yield int.from_bytes(data[start:end])
        elif data[0] in (3, 0x30):
            yield from der_integers(data[start + (data[0] == 3) : end])
        data = data[end:]


def mask(seed, data):
    return xor(data, b"".join(hashlib.sha1(seed + n.to_bytes(4)).digest() for n in range(32)))


class Rsa:
    """A public key, or a private one in PKCS#1, with OAEP-SHA1."""

    def __init__(self, pem):
        der = base64.b64decode("".join(pem.strip().splitlines()[1:-1]))
        self.modulus, self.exponent, *self.private = filter(None, der_integers(der))
        self.size = (self.modulus.bit_length() + 7) // 8

    def _power(self, block, exponent):
        return pow(int.from_bytes(block), exponent, self.modulus).to_bytes(self.size)

    def encrypt(self, message):
        seed = os.urandom(20)
        body = hashlib.sha1().digest() + (b"\x01" + message).rjust(self.size - 41, b"\0")
        body = mask(seed, body)
        return self._power(mask(body, seed) + body, self.exponent)

    def decrypt(self, sealed):
        block = self._power(sealed, self.private[0])
        return mask(mask(block[21:], block[1:21]), block[21:])[20:].partition(b"\x01")[2]

    def token(self):
        return self._power(b"\x6b" + b"\xbasalt\xcc".rjust(self.size - 1, b"\xbb"), self.private[0])
