"""The command line of a benchmark that is made of scenarios."""

import argparse
from collections.abc import Mapping

from harness.process import add_binaries_option


def scenario_parser(summary: str, scenarios: Mapping[str, object]) -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:<15}{run.__doc__}" for name, run in scenarios.items())
    parser = argparse.ArgumentParser(
        description=summary,
        epilog=f"scenarios:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    parser.add_argument(
        "--scale", type=float, default=1, help="shrink fleets, caps and times, such as by 0.01"
    )
    add_binaries_option(parser)
    return parser


def parse_scenarios(
    parser: argparse.ArgumentParser, scenarios: Mapping[str, object]
) -> argparse.Namespace:
    """The chosen scenarios come back in the order of `scenarios`."""
    options = parser.parse_args()
    if unknown := [name for name in options.scenarios if name not in scenarios]:
        parser.error(f"no scenario {unknown[0]}: choose from {', '.join(scenarios)}")
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    options.scenarios = [name for name in scenarios if name in (options.scenarios or scenarios)]
    return options
