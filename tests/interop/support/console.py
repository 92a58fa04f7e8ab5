"""Salt's own client libraries, kept loaded, since each `salt` command takes seconds to start.

Run with a release's Python and a master's folder. One line of JSON in gives one line out.
"""

import json
import os
import sys

import salt.client
import salt.config
import salt.runner
import salt.utils.network
import salt.wheel


def publish(opts, target, kind, function, arguments):
    # A new client each time, because the master makes a new root key whenever it starts.
    with salt.client.LocalClient(mopts=opts) as client:
        return client.pub(target, function, arguments, kind, timeout=30)["jid"]


def runner(opts, function):
    return salt.runner.RunnerClient(opts).cmd(function, print_event=False)


def wheel(opts, function, arguments):
    return salt.wheel.WheelClient(opts).cmd(function, arguments, print_event=False)


def addresses(opts):
    return salt.utils.network.ip_addrs()


def main():
    # Salt prints to standard output as it pleases.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    opts = salt.config.client_config(f"{sys.argv[1]}/master")
    actions = {action.__name__: action for action in (publish, runner, wheel, addresses)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"value": actions[name](opts, *arguments)}
        except Exception as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
