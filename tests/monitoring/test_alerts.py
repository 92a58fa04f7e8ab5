"""promtool runs each alert over made-up series, with one sample a minute."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.process import REPOSITORY, output_of

RULES = REPOSITORY / "config/alerts.yml"

# Each series, and its values in promtool's notation: `5+2x3` is 5 7 9 11.
Story = dict[str, str]


@dataclass
class Case:
    """Stories after which the alert is firing, has never fired, and fires no longer."""

    minutes: int
    fires: list[Story]
    quiet: list[Story]
    over: Sequence[Story] = ()


def sign_ins(outcome: str) -> str:
    return f'saltgate_sign_ins_total{{outcome="{outcome}"}}'


def shed(cause: str) -> str:
    return f'saltgate_shed_total{{cause="{cause}"}}'


def latency(within_a_second: str, in_all: str) -> Story:
    bucket = 'saltgate_sign_in_duration_seconds_bucket{{le="{}"}}'.format
    return {bucket("1.0"): within_a_second, bucket("5.0"): in_all, bucket("+Inf"): in_all}


def counted_once(series: str, minutes: int = 20, unrelated: str = sign_ins("accepted")) -> Case:
    """For an alert that one recent event sets off, but no old or unrelated one."""
    recent = f"0x{minutes - 5} 1x5"
    quiet = {series: f"3x{minutes}", unrelated: recent}
    return Case(minutes, [{series: recent}], [quiet], over=[{series: f"0 1x{minutes}"}])


FDS, MAX_FDS, CONNECTIONS = "process_open_fds", "process_max_fds", "saltgate_connections"
MEMORY, STARTED = "process_resident_memory_bytes", "process_start_time_seconds"
FAULTS, LOST = "saltgate_rsa_faults_total", "saltgate_database_lost"
FULL_DISK = 'saltgate_fault{cause="disk"}'
RELOADS = 'saltgate_reloads_total{{result="{}"}}'.format
ANSWER_MODE, ANSWERING = 'saltgate_mode{mode="answer"}', "saltgate_answering"
LEASE = "saltgate_lease_lost"
LEFT = 'saltgate_left_to_master{cause="rule_file"}'
DROPPED = 'saltgate_relay_dropped_total{{cause="{}"}}'.format
HELD, BACKLOG = "saltgate_relay_requests", "saltgate_bus_backlog"
LOST_EVENTS = "saltgate_dropped_bus_events_total"

CASES = {
    "SaltgateDown": Case(10, fires=[{"up": "1x5 0x5"}], quiet=[{"up": "1x4 0 1x5"}]),
    "SaltgateRestarting": Case(
        20, fires=[{STARTED: "1x4 2x4 3x4 4x5"}], quiet=[{STARTED: "1x4 2x4 3x10"}]
    ),
    "SaltgateDescriptorGrowth": Case(
        240,
        fires=[{FDS: "120+0.2x240", CONNECTIONS: "100x240"}],
        quiet=[
            {FDS: "120+10x240", CONNECTIONS: "100+10x240"},
            {FDS: "120x70 150x170", CONNECTIONS: "100x240"},
        ],
    ),
    "SaltgateDescriptorsLow": Case(
        30,
        fires=[{FDS: "896x30", MAX_FDS: "1024x30"}],
        quiet=[{FDS: "700x30", MAX_FDS: "1024x30"}, {FDS: "20x9 896x5 20x15", MAX_FDS: "1024x30"}],
    ),
    "SaltgateMemoryGrowth": Case(
        400,
        fires=[{MEMORY: "50000000+50000x400"}],
        quiet=[{MEMORY: "50000000+1000x400"}, {MEMORY: "20000000x130 140000000x270"}],
    ),
    "SaltgateShedding": Case(
        30,
        fires=[{shed(cause): "0+60x30"} for cause in ("expired", "queue_full", "rate_limited")],
        quiet=[{shed("abandoned"): "0+600x30"}, {shed("expired"): "0x9 20000 40000x20"}],
    ),
    "SaltgateSlowSignIns": Case(
        30,
        fires=[latency("0+95x30", "0+100x30")],
        quiet=[latency("0+995x30", "0+1000x30"), latency("0x30", "0x9 10000x21")],
    ),
    "SaltgateDeniedKeys": counted_once(sign_ins("denied")),
    "SaltgateStoreRetries": Case(
        30,
        fires=[{sign_ins("retry"): "0+6x30"}],
        quiet=[{sign_ins("retry"): "0x9 1x21"}, {sign_ins("pending"): "0+6x30"}],
    ),
    "SaltgateDatabaseLost": Case(10, fires=[{LOST: "0x5 1x5"}], quiet=[{LOST: "0x4 1 0x5"}]),
    "SaltgateFault": Case(10, fires=[{FULL_DISK: "0x5 1x5"}], quiet=[{FULL_DISK: "0x4 1 0x5"}]),
    "SaltgateFailedSignIns": counted_once(sign_ins("failed")),
    "SaltgateWorkerRestarts": counted_once('saltgate_worker_restarts_total{worker="rsa"}'),
    # A fault at start-up is there from the first sample.
    "SaltgateRsaFault": Case(10, fires=[{FAULTS: "1x10"}], quiet=[{FAULTS: "0x10"}]),
    "SaltgateReloadRefused": counted_once(RELOADS("refused"), 70, RELOADS("applied")),
    "SaltgateLockedOut": counted_once(sign_ins("bad_token")),
    "SaltgateNotAnswering": Case(
        20,
        fires=[{ANSWER_MODE: "1x20", ANSWERING: "1x5 0x15"}],
        quiet=[
            {ANSWER_MODE: "0x20", ANSWERING: "0x20"},
            {ANSWER_MODE: "1x20", ANSWERING: "1x5 0x3 1x12"},
        ],
    ),
    "SaltgateLeftToMaster": Case(
        20,
        fires=[{LEFT: "1x20", ANSWERING: "1x20"}],
        quiet=[{LEFT: "1x20", ANSWERING: "0x20"}, {LEFT: "1x3 0x17", ANSWERING: "1x20"}],
    ),
    "SaltgateShadowDisagrees": counted_once("saltgate_shadow_disagreements_total", 70),
    "SaltgateRelayDrops": Case(
        30,
        fires=[{DROPPED(cause): "0+1x30"} for cause in ("queue_full", "unanswered")],
        quiet=[{DROPPED("duplicate"): "0+60x30"}, {DROPPED("unanswered"): "0x9 40x21"}],
    ),
    "SaltgateRelayHolds": Case(20, [{HELD: "500x20"}], [{HELD: "5x5 20000x4 5x11"}]),
    "SaltgateLeaseLost": Case(10, fires=[{LEASE: "0x5 1x5"}], quiet=[{LEASE: "0x4 1 0x5"}]),
    "SaltgateEventBacklog": Case(20, [{BACKLOG: "5000x20"}], [{BACKLOG: "0x5 20000x2 0x13"}]),
    "SaltgateEventsLost": Case(30, [{LOST_EVENTS: "0+5x30"}], [{LOST_EVENTS: "0x9 40x21"}]),
}


def unit_test(story: Story, job: str, query: str, minutes: int, expected: int) -> object:
    def labelled(series: str) -> str:
        name, _, labels = series.rstrip("}").partition("{")
        return f'{name}{{job="{job}",instance="gate:9506",{labels}}}'

    check = {
        "expr": f"count({query}) or vector(0)",
        "eval_time": f"{minutes}m",
        "exp_samples": [{"labels": "{}", "value": expected}],
    }
    return {
        "name": f"{job}: {story}",
        "interval": "1m",
        "input_series": [{"series": labelled(name), "values": story[name]} for name in story],
        "promql_expr_test": [check],
    }


def test_promtool_accepts_the_rules(prometheus_folder: Path) -> None:
    report = output_of([prometheus_folder / "promtool", "check", "rules", "--lint-fatal", RULES])
    assert f"SUCCESS: {len(CASES)} rules found" in report


def test_every_alert_has_a_case_and_is_documented() -> None:
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    assert re.findall(r"- alert: (\w+)", RULES.read_text()) == list(CASES)
    assert re.findall(r"^\| `(Saltgate\w+)`", manual, re.MULTILINE) == list(CASES)


@pytest.mark.parametrize("alert", CASES)
def test_it_fires_and_stays_quiet(alert: str, prometheus_folder: Path, tmp_path: Path) -> None:
    case = CASES[alert]
    now = f'ALERTS{{alertname="{alert}",alertstate="firing"}}'
    ever = f"max_over_time({now}[1d])"
    tests = [
        *(unit_test(story, "saltgate", now, case.minutes, 1) for story in case.fires),
        *(unit_test(story, "saltgate", ever, case.minutes, 0) for story in case.quiet),
        *(unit_test(story, "saltgate", now, case.minutes, 0) for story in case.over),
        # Other exporters have `up` and `process_*` too.
        unit_test(case.fires[0], "node", ever, case.minutes, 0),
    ]
    file = tmp_path / "tests.yml"
    file.write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    assert "SUCCESS" in output_of([prometheus_folder / "promtool", "test", "rules", file])
