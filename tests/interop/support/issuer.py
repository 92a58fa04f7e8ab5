"""Plays each provider's token service and key set, on loopback."""

import base64
import http.server
import json
import ssl
import threading
import time
import urllib.parse

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding

from support.keys import private_key


def encode(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def key_set():
    modulus = private_key("issuer").public_key().public_numbers().n.to_bytes(256, "big")
    return json.dumps({"keys": [{"kty": "RSA", "kid": "1", "n": encode(modulus), "e": "AQAB"}]})


def token(claims):
    text = f"{encode({'alg': 'RS256', 'kid': '1'})}.{encode(claims)}"
    signature = private_key("issuer").sign(text.encode(), padding.PKCS1v15(), hashes.SHA256())
    return f"{text}.{encode(signature)}"


class Issuer(http.server.ThreadingHTTPServer):
    def __init__(self, claims, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.claims, self.life, self.audiences = claims, 600, []
        self.address = f"127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(**tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def token_for(self, audience):
        now = int(time.time())
        self.audiences.append(audience)
        return token({"aud": audience, "iat": now, "exp": now + self.life} | self.claims)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        if url.path == "/keys":
            self.answer(key_set())
        elif url.path == "/computeMetadata/v1/instance/service-accounts/default/identity":
            assert (self.headers["Metadata-Flavor"], query["format"]) == ("Google", "full")
            self.answer(self.server.token_for(query["audience"]))
        elif url.path == "/github":
            assert self.headers["Authorization"] == "bearer runner"
            self.answer(json.dumps({"value": self.server.token_for(query["audience"])}))
        else:
            self.answer(self.server.token_for(query["audience"]))

    def do_POST(self):
        assert self.path == "/api/v1/namespaces/prod/serviceaccounts/salt-minion/token"
        spec = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["spec"]
        assert spec["boundObjectRef"]["name"] == "web1"
        self.answer(json.dumps({"status": {"token": self.server.token_for(spec["audiences"])}}))

    def answer(self, text):
        self.send_response(200)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
