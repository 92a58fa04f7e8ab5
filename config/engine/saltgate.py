"""Tells saltgate the running master's settings and its live publish key.

`saltgate salt-setup` installs this file and overwrites any change to it.

A client of `sock_dir/saltgate.ipc` first gets one line of JSON. After that, each byte that it
sends is answered with the 76 bytes of the key, or with 76 dashes if the key is of another kind.
After the byte `r`, the master also acts at once on a request for a rotation, if one is waiting.
"""

import contextlib
import fnmatch
import json
import logging
import multiprocessing
import os
import selectors
import socket
import threading
import time
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import salt.master
import salt.utils.event
import salt.version

__opts__: Mapping[str, Any]  # Salt's loader provides it.

log = logging.getLogger(__name__)

hurried = threading.Event()

KEY_BYTES = 76
MAX_CLIENTS = 64
MAX_QUERIES_AT_ONCE = 256
PATIENCE_SECONDS = 0.5

SHOWN = (
    "auth_events",
    "auth_mode",
    "auto_accept",
    "autoreject_file",
    "autosign_file",
    "autosign_grains_dir",
    "autosign_timeout",
    "cachedir",
    "cluster_id",
    "cluster_isolated_filesystem",
    "cluster_pki_dir",
    "conf_file",
    "disable_aes_with_tls",
    "encryption_algorithm",
    "fips_mode",
    "interface",
    "ipc_mode",
    "key_type",
    "keys.cache_driver",
    "master_pubkey_signature",
    "master_sign_key_name",
    "master_sign_pubkey",
    "master_use_pubkey_signature",
    "max_minions",
    "minimum_auth_version",
    "open_mode",
    "permissive_pki_access",
    "pki_dir",
    "preserve_minion_cache",
    "publish_port",
    "publish_session",
    "ret_port",
    "rotate_aes_key",
    "signing_algorithm",
    "sock_dir",
    "symmetric_algorithm",
    "transport",
    "user",
)
SHOWN_AS_SET_OR_NOT = (
    "auth_events_autosign_grains",
    "cluster_key_pass",
    "key_pass",
    "signing_key_pass",
)


def auth_reactor(opts: Mapping[str, Any]) -> "str | bool":
    """The file that lists the reactor's tags, or else whether it may hear of sign-ins."""
    listed = opts.get("reactor")
    if not listed:
        # Its tags then come from `salt-run reactor.add`, so any of them may match.
        engines = opts.get("engines") or []
        for engine in engines if isinstance(engines, list) else [engines]:
            for name, options in engine.items() if isinstance(engine, dict) else [(engine, None)]:
                module = options.get("engine_module", name) if isinstance(options, dict) else name
                if module == "reactor":
                    return True
        return False
    if isinstance(listed, str):
        return str(Path(listed).absolute())
    entries = listed if isinstance(listed, list) else [listed]
    tags = (tag for entry in entries if isinstance(entry, dict) for tag in entry)
    return any(fnmatch.fnmatch("salt/auth", str(tag)) for tag in tags)


def hello(opts: Mapping[str, Any]) -> bytes:
    """The first line. It holds no secret."""
    settings = {name: opts[name] for name in SHOWN if name in opts}
    settings.update({name: bool(opts.get(name)) for name in SHOWN_AS_SET_OR_NOT})
    settings["reactor"] = auth_reactor(opts)
    tls = opts.get("ssl")
    if tls is not None:
        settings["ssl"] = {name: tls.get(name) for name in ("certfile", "keyfile", "ca_certs")}
        wanted = tls.get("cert_reqs")
        settings["ssl"]["cert_reqs"] = getattr(wanted, "name", wanted)
    line = {"version": 1, "salt": salt.version.__version__, "id": opts["id"], "settings": settings}
    return json.dumps({**line, "can_hurry": True}, default=str).encode() + b"\n"


def publish_key() -> bytes:
    """The key as it is now, or nothing if it cannot be had."""
    # The members of a cluster give their minions one key, which is not the member's own.
    entry = salt.master.SMaster.secrets.get("cluster_aes" if __opts__.get("cluster_id") else "aes")
    if entry is None:
        return b""
    secret = entry["secret"]
    # A process that was killed while it held the lock never lets go.
    if not secret.get_lock().acquire(timeout=PATIENCE_SECONDS):
        log.warning("The publish key is locked, so saltgate cannot have it")
        return b""
    try:
        key = bytes(secret.value)
        return key if len(key) == KEY_BYTES else b"-" * KEY_BYTES
    finally:
        secret.get_lock().release()


def rotate_if_asked() -> None:
    """Runs the step of the master's maintenance that looks for a request, such as salt-key's."""
    request = Path(__opts__["cachedir"], ".dfn")
    asked = request.read_bytes()
    now = int(time.time())
    try:
        with salt.utils.event.get_master_event(__opts__, __opts__["sock_dir"], False) as event:
            maintenance = types.SimpleNamespace(
                opts=__opts__, event=event, rotate=now, ipc_publisher=None
            )
            salt.master.Maintenance.handle_key_rotate(maintenance, now)
    except Exception:
        log.exception("Cannot rotate the publish key now, so the master will do it later")
        if not request.exists():
            request.write_bytes(asked)
            request.chmod(0o400)


def rotate_when_hurried() -> None:
    """Has a thread of its own, since `ping_on_rotate` waits for the master."""
    while hurried.wait():
        hurried.clear()
        with contextlib.suppress(OSError):
            rotate_if_asked()


def listen(path: Path) -> socket.socket:
    """Binds while the old socket still exists, so that the inode is a new one."""
    staged = path.with_name(f".saltgate.{os.getpid()}")
    staged.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(staged))
    staged.chmod(0o600)
    listener.listen(MAX_CLIENTS)
    listener.setblocking(False)
    staged.replace(path)
    return listener


def admit(selector: selectors.BaseSelector, listener: socket.socket, greeting: bytes) -> None:
    try:
        client, _ = listener.accept()
    except (BlockingIOError, ConnectionError):
        return
    if len(selector.get_map()) > MAX_CLIENTS:
        client.close()
        return
    client.setblocking(False)
    selector.register(client, selectors.EVENT_WRITE, (client, greeting))


def serve(selector: selectors.BaseSelector, client: socket.socket, owed: bytes) -> None:
    """Reads from a client only once it has taken all that it is owed."""
    try:
        if not owed:
            queries = client.recv(MAX_QUERIES_AT_ONCE)
            owed = publish_key() * len(queries) if queries else b""
            if owed and b"r" in queries:
                hurried.set()
        finished = not owed
        if owed:
            owed = owed[client.send(owed) :]
    except BlockingIOError:
        finished = False
    except OSError:
        finished = True
    if finished:
        selector.unregister(client)
        client.close()
    else:
        awaited = selectors.EVENT_WRITE if owed else selectors.EVENT_READ
        selector.modify(client, awaited, (client, owed))


def start() -> None:
    """Serves until the master is gone. Salt calls this in a child of the master."""
    master = multiprocessing.parent_process()
    if master is None or __opts__.get("__role") != "master":
        raise RuntimeError("the saltgate engine runs only in a salt-master")
    greeting = hello(__opts__)
    threading.Thread(target=rotate_when_hurried, daemon=True).start()
    path = Path(__opts__["sock_dir"], "saltgate.ipc")
    with listen(path) as listener, selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while True:
            ready = selector.select(PATIENCE_SECONDS)
            # An orphan's key is not the one that the next master will use.
            if os.getppid() != master.pid:
                break
            for entry, _ in ready:
                if entry.data is None:
                    admit(selector, listener, greeting)
                else:
                    serve(selector, *entry.data)
        for entry in selector.get_map().values():
            if entry.data is not None:
                entry.data[0].close()
