"""Runs under Salt's own Python for as long as its master does, so no timing holds a start-up.

Each line of input is a JSON list of a method and its arguments, and gets one line of JSON back.
The only argument is the folder that holds the settings of the master and the minions.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import salt.channel.client
import salt.client
import salt.config
import salt.exceptions
import salt.payload
import salt.utils.jid
import zmq

PATIENCE_SECONDS = 60
# Enough to keep two cores busy.
JOBS_AT_ONCE = 4
# For a slow pillar to reach its worker.
HEAD_START_SECONDS = 0.5


class Client:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.options = salt.config.client_config(str(folder / "master/master"))
        self.caller: Any = None

    def ping(self, minion: str, patience: float = PATIENCE_SECONDS) -> bool:
        """A client of its own, like the `salt` command's, has no earlier events to wade through."""
        with salt.client.LocalClient(mopts=self.options) as client:
            try:
                return client.cmd(minion, "test.ping", timeout=patience).get(minion) is True
            except salt.exceptions.SaltException:
                return False

    def jobs(self, minion: str, functions: list[str]) -> list[int]:
        """The exit codes of the jobs that returned."""
        codes = []
        with salt.client.LocalClient(mopts=self.options) as client:
            for start in range(0, len(functions), JOBS_AT_ONCE):
                batch = functions[start : start + JOBS_AT_ONCE]
                for job in [client.run_job(minion, name, listen=True) for name in batch]:
                    tag = f"salt/job/{job['jid']}/ret/{minion}"
                    if event := client.event.get_event(wait=PATIENCE_SECONDS, tag=tag):
                        codes.append(event["retcode"])
        return codes

    def call(self, minion: str, function: str, *arguments: object) -> object:
        """What `salt-call` does, as that minion. A process can act for only one."""
        if self.caller is None:
            self.caller = salt.client.Caller(str(self.folder / minion / "minion"))
        return self.caller.cmd(function, *arguments)

    def returns(self, minion: str, count: int, size: int, patience: float, delay: float) -> Any:
        """Sends job returns at once, after a pillar that takes `delay` seconds if that is not 0.

        Gives the seconds after which each was acknowledged, for those within `patience`.
        """
        self.call(minion, "test.ping")
        options = self.caller.opts
        job = {"cmd": "_return", "id": minion, "fun": "test.ping", "return": "x" * size}
        grains = {"id": minion, "delay": delay}
        pillar = {"cmd": "_pillar", "id": minion, "grains": grains, "saltenv": None, "ver": "2"}
        with salt.channel.client.ReqChannel.factory(options) as channel:
            # This signs in.
            channel.send({"cmd": "_file_envs", "id": minion})
            loads = [job | {"jid": salt.utils.jid.gen_jid({})} for _ in range(count)]
            slow, *jobs = (salt.payload.dumps(channel._package_load(it)) for it in (pillar, *loads))

        context, poller = zmq.Context(), zmq.Poller()

        def send(request: bytes) -> Any:
            socket = context.socket(zmq.REQ)
            socket.connect(options["master_uri"])
            socket.send(request, copy=False)
            return socket

        held = send(slow) if delay else None
        time.sleep(HEAD_START_SECONDS if held else 0)
        started = time.monotonic()
        for request in jobs:
            poller.register(send(request), zmq.POLLIN)
        seconds = []
        while poller.sockets and (left := started + patience - time.monotonic()) > 0:
            for socket, _ in poller.poll(round(1000 * left)):
                poller.unregister(socket)
                if salt.payload.loads(socket.recv()) != "bad load":
                    seconds.append(time.monotonic() - started)
        # The next run finds the master idle.
        if held and (held.poll(0) or not held.poll(1000 * (delay + PATIENCE_SECONDS))):
            sys.exit(f"the pillar did not take {delay} s")
        for socket, _ in poller.sockets if held else ():
            socket.poll(1000 * PATIENCE_SECONDS)
        context.destroy(linger=0)
        return seconds


def main() -> None:
    # Salt prints some of its errors.
    answers, sys.stdout = sys.stdout, sys.stderr
    client = Client(Path(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        started = time.perf_counter()
        result = getattr(client, method)(*arguments)
        print(json.dumps([result, time.perf_counter() - started]), file=answers, flush=True)


if __name__ == "__main__":
    main()
