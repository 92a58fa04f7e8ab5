"""Runs under Salt's own Python for as long as its master does, so no timing holds a start-up.

Each line of input is a JSON list of a method and its arguments, and gets one line of JSON back.
The only argument is the folder that holds the settings of the master and the minions.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import salt.client
import salt.config
import salt.exceptions

PATIENCE_SECONDS = 60
# Enough to keep two cores busy.
JOBS_AT_ONCE = 4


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
