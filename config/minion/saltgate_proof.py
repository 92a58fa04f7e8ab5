"""Gives a Salt minion the grain `saltgate_proof`, with which saltgate lets it join.

saltgate wrote this file. The proof names the minion's own key, so a copy admits nobody else.
"""

import base64
import contextlib
import hashlib
import json
import logging
import os
import re
import ssl
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import salt.crypt
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa

__opts__: Mapping[str, Any]  # Salt's loader provides it.

SETTINGS: "dict[str, Any]" = {}

GRAIN = "saltgate_proof"
PATIENCE_SECONDS = 15
# A minion that signs in twice in this time has not got in, and so gets a new proof.
RETRY_SECONDS = 900
PROOF_LIFE_SECONDS = 5

log = logging.getLogger(__name__)


def _audience(opts: Mapping[str, Any]) -> str:
    """Names the minion's key, and makes that first if there is none. Salt then uses it."""
    folder = Path(opts["pki_dir"])
    private, pem = folder / "minion.pem", serialization.Encoding.PEM
    spki = serialization.PublicFormat.SubjectPublicKeyInfo
    if not private.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = rsa.generate_private_key(65537, int(opts["keysize"]))
        form = serialization.PrivateFormat.TraditionalOpenSSL
        _add_file(private, key.private_bytes(pem, form, serialization.NoEncryption()))
    public = serialization.load_pem_private_key(private.read_bytes(), None).public_key()
    if not (folder / "minion.pub").exists():
        _add_file(folder / "minion.pub", public.public_bytes(pem, spki))
    der = public.public_bytes(serialization.Encoding.DER, spki)
    return "saltgate:" + hashlib.sha256(der).hexdigest()


def _add_file(path: Path, content: bytes) -> None:
    """Whole or not at all. If another process is quicker, its file stays."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        Path(draft).unlink()


def _fetch(
    url: str, headers: "dict[str, str]", body: Any = None, ca_file: "Path | None" = None
) -> str:
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file))
    # Only GitHub's service is outside the machine's own network.
    proxies = urllib.request.ProxyHandler(None if SETTINGS["source"] == "github" else {})
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    with urllib.request.build_opener(tls, proxies).open(request, timeout=PATIENCE_SECONDS) as reply:
        return str(reply.read().decode())


def _run(*command: str) -> str:
    ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    if ran.returncode != 0:
        raise RuntimeError(f"{command[0]} failed: {ran.stderr.strip()}")
    return ran.stdout


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _from_gcp(audience: str, _id: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    query = urllib.parse.urlencode({"audience": audience, "format": "full"})
    path = "computeMetadata/v1/instance/service-accounts/default/identity"
    return _fetch(f"http://{host}/{path}?{query}", {"Metadata-Flavor": "Google"})


def _from_aws(audience: str, _id: str) -> str:
    wanted = ("--audience", audience, "--signing-algorithm", "RS256", "--output", "json")
    return str(
        json.loads(_run("aws", "sts", "get-web-identity-token", *wanted))["WebIdentityToken"]
    )


def _from_kubernetes(audience: str, _id: str) -> str:
    """The pod's own token says who it is, and asks for one with this audience."""
    folder = Path(SETTINGS["service_account"])
    token = (folder / "token").read_text().strip()
    own = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["kubernetes.io"]
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    account = f"namespaces/{own['namespace']}/serviceaccounts/{own['serviceaccount']['name']}"
    pod = {"apiVersion": "v1", "kind": "Pod", "name": own["pod"]["name"], "uid": own["pod"]["uid"]}
    spec = {"audiences": [audience], "expirationSeconds": 600, "boundObjectRef": pod}
    body = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec}
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    reply = _fetch(f"https://{server}/api/v1/{account}/token", headers, body, folder / "ca.crt")
    return str(json.loads(reply)["status"]["token"])


def _from_github(audience: str, _id: str) -> str:
    url = f"{os.environ['ACTIONS_ID_TOKEN_REQUEST_URL']}&audience={urllib.parse.quote(audience)}"
    headers = {"Authorization": f"bearer {os.environ['ACTIONS_ID_TOKEN_REQUEST_TOKEN']}"}
    return str(json.loads(_fetch(url, headers))["value"])


def _from_program(audience: str, _id: str) -> str:
    return _run(SETTINGS["program"], audience)


def _from_certificate(audience: str, minion_id: str) -> str:
    text = f"saltgate x509\n{minion_id}\n{audience}".encode()
    key = serialization.load_pem_private_key(Path(SETTINGS["key"]).read_bytes(), None)
    if isinstance(key, rsa.RSAPrivateKey):
        signature = key.sign(text, padding.PKCS1v15(), hashes.SHA256())
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        signature = key.sign(text, ec.ECDSA(hashes.SHA256()))
    elif isinstance(key, ed25519.Ed25519PrivateKey):
        signature = key.sign(text)
    else:
        raise ValueError("the certificate's key must be RSA, ECDSA or Ed25519")
    chain = Path(SETTINGS["certificate"]).read_text()
    blocks = re.findall(r"BEGIN CERTIFICATE-----([^-]*)-----END", chain)
    return ".".join(["x509", *map(_base64, [signature, *map(base64.b64decode, blocks)])])


def _from_token(audience: str, minion_id: str) -> str:
    """The token is the seed of a signing key, and so never leaves this file."""
    token = SETTINGS["token"].encode()
    seed = hashlib.sha256(b"saltgate token key\n" + token).digest()
    text = f"saltgate token\n{minion_id}\n{audience}".encode()
    signature = ed25519.Ed25519PrivateKey.from_private_bytes(seed).sign(text)
    return f"token.{hashlib.sha256(token).hexdigest()[:16]}.{signature.hex()}"


SOURCES: "dict[str, Callable[[str, str], str]]" = {
    "gcp": _from_gcp,
    "aws": _from_aws,
    "kubernetes": _from_kubernetes,
    "github": _from_github,
    "program": _from_program,
    "certificate": _from_certificate,
    "token": _from_token,
}


def _renew(known: "dict[str, Any]", opts: Mapping[str, Any]) -> None:
    try:
        known["proof"] = SOURCES[SETTINGS["source"]](_audience(opts), opts["id"]).strip()
    except Exception as error:
        log.error("Cannot get the proof for saltgate, and will try again: %s", error)
    known["made"] = time.monotonic()


def _known_to_this_process() -> "dict[str, Any]":
    """Salt makes grains once, and a proof expires. So each retry of a sign-in gets a new one."""
    auth = salt.crypt.AsyncAuth
    if not hasattr(auth, GRAIN):
        known: dict[str, Any] = {"proof": "", "tried": None}
        stock_payload = auth.minion_sign_in_payload

        def payload(self: Any) -> Any:
            now, load = time.monotonic(), stock_payload(self)
            is_retry = known["tried"] is not None and now - known["tried"] < RETRY_SECONDS
            if GRAIN in load.get("autosign_grains", {}):
                if (is_retry or not known["proof"]) and now - known["made"] > PROOF_LIFE_SECONDS:
                    _renew(known, self.opts)
                load["autosign_grains"][GRAIN], known["tried"] = known["proof"], now
            return load

        _renew(known, __opts__)
        known["grain"] = known["proof"]
        auth.minion_sign_in_payload = payload
        setattr(auth, GRAIN, known)
    return dict(getattr(auth, GRAIN))


def saltgate_proof() -> "dict[str, str]":
    return {GRAIN: _known_to_this_process()["grain"]}
