"""RSA keys for tests, made once per run and known by name."""

import functools

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

PEM = serialization.Encoding.PEM
SPKI = serialization.PublicFormat.SubjectPublicKeyInfo
PKCS1 = serialization.PublicFormat.PKCS1


@functools.cache
def private_key(name, bits=2048):
    return rsa.generate_private_key(65537, bits)


def public_pem(key, form=SPKI):
    return key.public_key().public_bytes(PEM, form).decode()


def private_pem(key):
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(PEM, form, serialization.NoEncryption()).decode()


def load_public(pem):
    return serialization.load_pem_public_key(pem.encode())
