"""A real Prometheus scrapes a daemon in each role, and runs every query that is shipped."""

import contextlib
import json
import math
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from harness.daemon import Daemon, http_get, saltgate, serving
from harness.process import LOOPBACK, REPOSITORY, TARGET_DIR, free_port, running, wait_until
from harness.wire import ask, run_bounded, sign_in_request

RULES = REPOSITORY / "config/alerts.yml"
DASHBOARD = json.loads((REPOSITORY / "config/dashboard.json").read_text())
THRESHOLD = re.compile(r" (>|==) [\d.]+$")


@dataclass
class Prometheus:
    port: int
    daemons: list[Daemon]

    def api(self, route: str, **parameters: str) -> Any:
        query = urllib.parse.urlencode(parameters)
        answer = json.loads(http_get(self.port, f"/api/v1/{route}?{query}"))
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def values(self, query: str) -> list[float]:
        """A quantile of no observations is NaN, which is not data."""
        values = (float(series["value"][1]) for series in self.api("query", query=query)["result"])
        return [value for value in values if math.isfinite(value)]

    def is_ready(self) -> bool:
        with contextlib.suppress(ConnectionError):
            return "is Ready" in http_get(self.port, "/-/ready")
        return False

    def wait_for_sign_ins(self, count: int) -> None:
        query = 'sum(saltgate_sign_ins_total{outcome="accepted"})'
        wait_until(f"a scrape of {count} sign-ins", lambda: self.values(query) == [count])


def in_front(root: Path) -> contextlib.AbstractContextManager[Daemon]:
    """Every series exists from the start, so the master need not be running."""
    (root / "etc").mkdir(parents=True)
    settings = {"root_dir": str(root), "interface": LOOPBACK, "ret_port": free_port()}
    (root / "etc/master").write_text(json.dumps(settings))
    flags = ["--salt-config", str(root / "etc"), "--state-dir", str(root / "state")]
    return serving(TARGET_DIR / "debug", flags, root, root / "master.pub")


@pytest.fixture(scope="module")
def prometheus(
    prometheus_folder: Path, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Prometheus]:
    folder = tmp_path_factory.mktemp("prometheus")
    with (
        saltgate(TARGET_DIR / "debug", folder / "state", {"auto_accept": True}) as daemon,
        in_front(folder / "front") as front,
    ):
        target = {"targets": [f"{LOOPBACK}:{each.metrics_port}" for each in (daemon, front)]}
        settings = {
            "global": {"scrape_interval": "500ms"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "saltgate", "static_configs": [target]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        server = Prometheus(free_port(), [daemon, front])
        command = [
            prometheus_folder / "prometheus",
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={LOOPBACK}:{server.port}",
        ]
        with running(command, folder / "prometheus.log", server.is_ready):
            # Rates and quantiles need a scrape on each side of a sign-in.
            wait_until("two scrapes", lambda: len(server.values("rate(up[1m])")) == 2)
            server.wait_for_sign_ins(0)
            request = sign_in_request("web1", daemon.master_pub.read_text())
            run_bounded(ask(daemon.port, "zeromq", request))
            server.wait_for_sign_ins(1)
            yield server


def test_every_alert_has_data_to_judge(prometheus: Prometheus) -> None:
    (group,) = prometheus.api("rules")["groups"]
    assert len(group["rules"]) == RULES.read_text().count("- alert:")
    for rule in group["rules"]:
        measure, thresholds = THRESHOLD.subn("", rule["query"])
        assert thresholds == 1, f"{rule['name']} does not end in a threshold"
        assert prometheus.values(measure), f"{rule['name']} has no data"


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_panel_has_data(prometheus: Prometheus, panel: dict[str, Any]) -> None:
    assert panel["targets"]
    for target in panel["targets"]:
        query = target["expr"].replace("$__rate_interval", "5m").replace("$instance", ".+")
        assert prometheus.values(query), f"no data for {query}"


def test_the_dashboard_offers_the_daemon_as_a_choice(prometheus: Prometheus) -> None:
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    ((selector, label),) = re.findall(r"^label_values\((.+), (\w+)\)$", variable["query"])
    choices = prometheus.api(f"label/{label}/values", **{"match[]": selector})
    assert set(choices) == {f"{LOOPBACK}:{each.metrics_port}" for each in prometheus.daemons}


def test_every_metric_and_label_value_is_documented(prometheus: Prometheus) -> None:
    documented = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/monitoring.md").read_text()))
    served = "\n".join(line for each in prometheus.daemons for line in each.metrics())
    names = re.findall(r"^(\w+?)(?:_bucket|_sum|_count)?\b", served, re.MULTILINE)
    assert "process_open_fds" in names
    assert {*names, *re.findall(r'="([a-z_]+)"', served)} - documented == set()
