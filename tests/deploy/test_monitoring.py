"""The alerts and the board, against promtool and a running service."""

import itertools
import json
import re
import shutil
import subprocess
from collections import defaultdict

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from queue_service.settings import parse_settings
from tests.support import deploy_tools
from tests.support.service import Service, eventually

pytestmark = pytest.mark.server

PROMETHEUS = deploy_tools.DEPLOY / "prometheus"
GROUPS = yaml.safe_load((PROMETHEUS / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
BOARD = json.loads((deploy_tools.DEPLOY / "grafana/queue-service.json").read_text())
QUERIES = [target["expr"] for panel in BOARD["panels"] for target in panel.get("targets", [])]

ADDED_BY_PROMETHEUS = {"job", "instance", "pod"}


def promtool(*arguments, text=None):
    """Its complaints, if it has any."""
    command = [deploy_tools.promtool(), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else None


def syntax_errors(queries, folder):
    rules = [
        {"record": f"query{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(queries)
    ]
    (folder / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    return promtool("check", "rules", folder / "rules.json")


def unknown_in(query, exposition):
    """The metrics, labels and fixed values that a query names, and the service does not serve."""
    served = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            for label, value in [("__name__", sample.name), *sample.labels.items()]:
                served[sample.name][label].add(value)
    unknown, labels = set(), set(ADDED_BY_PROMETHEUS)
    for name, selector in re.findall(r"\b((?:qs|process)_\w+)(?:\{(.*?)\})?", query):
        unknown |= {name} - served.keys()
        labels |= served[name].keys()
        for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', selector):
            unknown |= {label} - labels
            if re.fullmatch(r"[\w/|]+", pattern):
                unknown |= set(pattern.split("|")) - served[name][label]
    for listed in re.findall(r"\b(?:by|without) \((.*?)\)", query):
        unknown |= set(listed.split(", ")) - labels
    return unknown


@pytest.fixture(scope="module")
def exposition(new_document):
    """What an admin is served, once a request has been answered and another one waits."""
    service = Service(parse_settings(new_document(auth="keys")))

    def scrape():
        text = service.http.get("/metrics").raise_for_status().text
        return all(f"\n{name}{{" in text for name in wanted) and text

    wanted = ("qs_recent_wait_seconds", "qs_tenant_requests_unfinished")
    try:
        service.client.submit("Hello").result(timeout=30)
        service.stop("chat")
        service.client.submit("Hello again")
        return eventually(scrape)
    finally:
        service.close()


def test_the_alerts_pass_promtool_and_their_own_tests():
    assert promtool("check", "rules", PROMETHEUS / "alerts.yaml") is None
    assert promtool("test", "rules", PROMETHEUS / "alerts.test.yaml") is None


def test_each_alert_is_shown_both_firing_and_quiet():
    cases = yaml.safe_load((PROMETHEUS / "alerts.test.yaml").read_text())["tests"]
    shown = {(at["alertname"], "exp_alerts" in at) for c in cases for at in c["alert_rule_test"]}
    assert shown == set(itertools.product(ALERTS, (True, False)))


def test_the_alerts_tests_notice_a_figure_that_is_counted_once_a_process(tmp_path):
    shutil.copy(PROMETHEUS / "alerts.test.yaml", tmp_path)
    summed = (PROMETHEUS / "alerts.yaml").read_text().replace("max without", "sum without")
    (tmp_path / "alerts.yaml").write_text(summed)
    assert "QueueServiceRolloutBroken" in promtool("test", "rules", tmp_path / "alerts.test.yaml")


def test_the_cluster_gets_the_same_alerts_and_board(find):
    assert find("PrometheusRule")["spec"]["groups"] == GROUPS, "run deploy/prometheus/make-rule.sh"
    assert json.loads(find("ConfigMap", "grafana")["data"]["queue-service.json"]) == BOARD


def test_the_alerts_page_explains_each_alert():
    page = (deploy_tools.ROOT / "docs/reference/alerts.md").read_text()
    explained = dict(re.findall(r"(?m)^\| `(QueueService\w+)` \| (\w+) \|", page))
    assert explained == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}


def test_the_boards_queries_parse(tmp_path):
    assert syntax_errors(QUERIES, tmp_path) is None
    assert "parse error" in syntax_errors(["rate(qs_tokens_total)"], tmp_path)
    declared = {variable["name"] for variable in BOARD["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]+)", json.dumps(BOARD))) == declared


def test_the_boards_panels_fill_their_grid_once():
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in BOARD["panels"])
        for x, y in itertools.product(range(at["w"]), range(at["h"]))
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))


def test_the_live_metrics_pass_promtool(exposition):
    assert promtool("check", "metrics", text=exposition) is None
    misnamed = exposition.replace("qs_tokens_total", "qs_tokens")
    assert "_total" in promtool("check", "metrics", text=misnamed)


def test_the_service_serves_all_that_the_alerts_and_the_board_name(exposition):
    variables = [variable["query"] for variable in BOARD["templating"]["list"]]
    for query in [*(rule["expr"] for rule in ALERTS.values()), *QUERIES, *variables]:
        assert unknown_in(query, exposition) == set(), query


def test_the_board_knows_every_condition(exposition):
    served = set(re.findall(r'condition="(\w+)"', exposition))
    assert set(re.findall(r'condition="(\w+)"', "".join(QUERIES))) == served


def test_a_name_that_is_not_served_is_noticed(exposition):
    query = 'max by (pool) (qs_replicas{state=~"ready|asleep", zone=~".+"} + qs_replica)'
    assert unknown_in(query, exposition) == {"pool", "asleep", "zone", "qs_replica"}
