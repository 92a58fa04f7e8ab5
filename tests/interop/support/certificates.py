"""A throwaway certificate authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from support.keys import PEM, private_key, private_pem


class Authority:
    def __init__(self, folder, name):
        self.folder = folder
        self.name = name
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.path = self.certify(name, x509.BasicConstraints(ca=True, path_length=0), usage)

    def issue(self, name):
        """Return `certfile` and `keyfile` settings, good for either end on loopback."""
        # A 3008 minion checks the server's certificate against the address it dialled.
        address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        certfile = self.certify(name, x509.SubjectAlternativeName([address]))
        keyfile = self.folder / f"{name}.key"
        keyfile.touch(0o600)
        keyfile.write_text(private_pem(private_key(name)))
        return {"certfile": certfile, "keyfile": str(keyfile)}

    def certify(self, name, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        signer, subject = private_key(self.name), private_key(name).public_key()
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={self.name}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=subject,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - day,
            not_valid_after=now + day,
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(subject),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        path = self.folder / f"{name}.crt"
        path.write_bytes(builder.sign(signer, hashes.SHA256()).public_bytes(PEM))
        return str(path)
