"""A master behind `saltgate serve --upstream`, with the standard library alone.

small_master.py CONTROL_SOCKET REQUEST_PORT PUBLISH_PORT

It prints each request as a JSON line, serves a pillar, and keeps publishing test.ping.
"""

import base64
import contextlib
import hashlib
import json
import os
import socketserver
import sys
import threading
import time

from plain import Control, ControlError, Crypticle, Rsa, ZeroMq, pack, unpack

ALGORITHM = "PKCS1v15-SHA1"


def ask(command, **arguments):
    with contextlib.closing(Control(sys.argv[1])) as control:
        return control.ask(command, **arguments)


def sign(data):
    digest = base64.b64encode(hashlib.sha1(data).digest()).decode()
    return base64.b64decode(ask("sign", algorithm=ALGORITHM, digest=digest)["signature"])


def pillar_reply(pillar, public_key, nonce):
    key = base64.b64encode(os.urandom(56))
    wrapped = Rsa(public_key).encrypt(key)
    data = pack({"key": wrapped, "pillar": pillar, "nonce": nonce})
    return {"key": wrapped, "pillar": Crypticle(key).seal({"data": data, "sig": sign(data)})}


def answer(envelope):
    if envelope["enc"] == "clear":
        return envelope["load"]
    try:
        keys = ask("session_key", id=envelope["id"])
    except ControlError:
        return "bad load"
    sessions = (Crypticle(keys[name]) for name in ("key", "previous"))
    session = next((each for each in sessions if each.fits(envelope["load"])), None)
    if session is None:
        return "bad load"
    load = session.open(envelope["load"])
    seen = {"id": envelope["id"], "cmd": load["cmd"], "return": load.get("return")}
    os.write(1, f"{json.dumps(seen)}\n".encode())
    if load["cmd"] == "_pillar":
        return pillar_reply({"for": envelope["id"]}, keys["public_key"], load["nonce"])
    return session.seal(True, load["nonce"])


class Requests(socketserver.BaseRequestHandler):
    def handle(self):
        link = ZeroMq(self.request, b"REP")
        for request in link:
            link.send_routed(pack(answer(unpack(request))))


class Subscriber(socketserver.BaseRequestHandler):
    def handle(self):
        link = ZeroMq(self.request, b"PUB")
        for number in range(100):
            time.sleep(2)
            job = {"fun": "test.ping", "arg": [], "tgt": "*", "tgt_type": "glob", "ret": ""}
            load = Crypticle(ask("publish_key")["key"]).seal(job | {"jid": f"2{number:019}"})
            link.send(pack({"enc": "aes", "load": load, "sig": sign(load), "sig_algo": ALGORITHM}))


if __name__ == "__main__":
    for port, handler in zip(sys.argv[2:], (Requests, Subscriber), strict=True):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", int(port)), handler)
        threading.Thread(target=server.serve_forever).start()
    print("listening", flush=True)
    # From Python 3.12 on, no thread can start once this one has ended.
    threading.Event().wait()
