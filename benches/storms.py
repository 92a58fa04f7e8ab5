#!/usr/bin/env python3
"""Put saltgate through sign-in storms, and print each figure beside its target.

Each scenario starts its own daemons on loopback. Their state is kept under TMPDIR, which should
be on a real disk. The exit status is 0 if all targets are met, 1 if not, and 2 after an error.
"""

import os
import resource
import tempfile
import time
from pathlib import Path

from harness.figures import show
from harness.options import parse_scenarios, scenario_parser
from harness.process import build_release, run_command
from harness.stores import Stores
from scenarios import arrivals, connections, floods, speed
from scenarios.rig import Rig

# First contact comes first, since the others can use the keys that it leaves.
SCENARIOS = {
    "first-contact": arrivals.first_contact,
    "storm": arrivals.storm,
    "overload": arrivals.overload,
    "flood": floods.flood,
    "sources": floods.sources,
    "descriptors": connections.descriptors,
    "slow-openings": connections.slow_openings,
    "idle-memory": connections.idle_memory,
    "large-fleet": arrivals.large_fleet,
    "first-run": speed.first_run,
    "light-load": speed.light_load,
    "cores": speed.cores,
}


def main() -> bool:
    options = parse_scenarios(scenario_parser(__doc__, SCENARIOS), SCENARIOS)
    binaries = options.binaries or build_release()
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    print(f"{len(os.sched_getaffinity(0))} cores, shared with the load; {limit:,} descriptors.")
    print("Minions come from one address, and resend after 5 s as Salt's do (--retry salt).")
    print("They check each reply's signature and nonce, and decrypt nothing (--verify 0).")
    if options.scale < 1:
        print(f"At scale {options.scale} this is a trial: the targets are for the full size.")

    missed, started = 0, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="saltgate-storms-") as folder:
        rig = Rig(binaries, Stores(binaries, Path(folder)), options.scale)
        for name in options.scenarios:
            print(f"\n{name}: {SCENARIOS[name].__doc__}", flush=True)
            missed += show(SCENARIOS[name](rig))
    print(f"\nTargets missed: {missed}. The run took {time.monotonic() - started:.0f} s.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
