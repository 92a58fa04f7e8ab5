"""Run salt-key once for each list of arguments in the JSON on standard input; print the outputs.

It runs under Salt's Python. Each run is a fork, since importing Salt is most of the cost.
"""

import json
import os
import sys
import tempfile

import salt.cli.key
import salt.key
import salt.scripts


def output_of(arguments: list[str]) -> str:
    with tempfile.TemporaryFile() as output:
        if (child := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            sys.argv = ["salt-key", *arguments]
            salt.scripts.salt_key()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0, arguments
        output.seek(0)
        return output.read().decode()


print(json.dumps([output_of(arguments) for arguments in json.load(sys.stdin)]))
