#!/usr/bin/env python3
"""Measure nodes that share a PostgreSQL, make them fail, and print each figure beside its target.

It starts its own PostgreSQL and HAProxy on loopback. All state is kept under TMPDIR, which should
be on a real disk. The exit status is 0 if all targets are met, 1 if not, and 2 after an error.
"""

import tempfile
from pathlib import Path

from harness.figures import show
from harness.options import parse_scenarios, scenario_parser
from harness.postgres import postgres
from harness.process import build_release, run_command
from harness.stores import Stores
from shared import costs, failures, speed
from shared.rig import NodeRig

SCENARIOS = {
    "warm": speed.warm,
    "first-contact": speed.first_contact,
    "queries": speed.queries,
    "spreading": speed.spreading,
    "node-killed": failures.node_killed,
    "restart": failures.restart,
    "crash": failures.crash,
    "unit-costs": costs.unit_costs,
    "cold-lookups": costs.cold_lookups,
}


def main() -> bool:
    options = parse_scenarios(scenario_parser(__doc__, SCENARIOS), SCENARIOS)
    binaries, missed = options.binaries or build_release(), 0
    with (
        tempfile.TemporaryDirectory(prefix="saltgate-nodes-") as folder,
        postgres("--durable") as server,
    ):
        print(f"PostgreSQL {server.sql('SHOW server_version')}, with its default settings.")
        rig = NodeRig(binaries, Stores(binaries, Path(folder)), options.scale, server)
        for name in options.scenarios:
            print(f"\n{name}: {SCENARIOS[name].__doc__}", flush=True)
            missed += show(SCENARIOS[name](rig))
    print(f"\nTargets missed: {missed}.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
