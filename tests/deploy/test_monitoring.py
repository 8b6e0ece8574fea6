"""The alerts and the dashboard, against promtool and a real Prometheus."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.deploy.chart import CHART, DEPLOY, NAMESPACE, Release, load, run
from tests.deploy.services import ask_prometheus, prometheus, query
from tests.e2e.models import random_tokens
from tests.e2e.server import wait_for, workers_of

ALERTS = CHART / "files" / "alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")
MONITORED = {name: {"enabled": True} for name in ("serviceMonitor", "alerts", "dashboard")}


def rules_of(rule_file):
    return [rule for group in rule_file["groups"] for rule in group["rules"]]


def test_each_alert_fires_and_stays_quiet():
    run("promtool", "check", "rules", "--lint-fatal", ALERTS)
    run("promtool", "test", "rules", ALERT_TESTS)
    cases = [case for test in load(ALERT_TESTS)["tests"] for case in test["alert_rule_test"]]
    assert {(case["alertname"], "exp_alerts" in case) for case in cases} == {
        (rule["alert"], fires) for rule in rules_of(load(ALERTS)) for fires in (True, False)
    }


def queries_of(dashboard, instance):
    """With the variables filled in from their own queries, as Grafana does."""
    values = {"__rate_interval": "1m"}

    def fill(text):
        return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], text)

    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            found = ask_prometheus(f"label/{label}/values", **{"match[]": fill(series)})
            (values[variable["name"]],) = found
    assert values["instance"] == instance
    return [fill(t["expr"]) for panel in dashboard["panels"] for t in panel.get("targets", [])]


def send_load(pod):
    def send(seed):
        body = {"prompt": random_tokens(100, seed % 4), "max_tokens": 20, "ignore_eos": True}
        assert pod.call("/v1/completions", json.dumps(body)).status == 200

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(send, range(16)))


@pytest.mark.parametrize("prefix", ["cistern_", "vllm:"])
def test_every_panel_and_alert_has_data_from_a_loaded_server(node, small_values, tmp_path, prefix):
    metrics = {**MONITORED, "prefix": prefix}
    release = Release({**small_values, "metrics": metrics})
    (pod,) = node.install(release)
    instance = f"{pod.address}:{pod.port('http')}"
    (dashboard,) = map(json.loads, release["ConfigMap"]["data"].values())
    (tmp_path / "rules.yaml").write_text(json.dumps(release["PrometheusRule"]["spec"]))

    # The Prometheus Operator names a job after its Service, and adds the namespace.
    job = {
        "job_name": release["Service"]["metadata"]["name"],
        "static_configs": [{"targets": [instance], "labels": {"namespace": NAMESPACE}}],
    }
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [job],
    }
    with prometheus(tmp_path, config):
        send_load(pod)
        # A later scrape may time out, and every series is then missing until the next.
        tokens, releases = (
            prefix + name for name in ("generation_tokens_total", "release_latency_seconds_count")
        )
        whole_load = f"timestamp({tokens}) and {tokens} == {16 * 20} and {releases} > 0"
        (scraped_at,) = wait_for(lambda: query(whole_load), "the load to be scraped")
        queries = queries_of(dashboard, instance)
        assert len(queries) > 30
        for rule in rules_of(release["PrometheusRule"]["spec"]):
            queries += re.findall(r"[\w:]+\{.*?\}", rule["expr"])
        for expression in queries:
            values = query(expression, at=scraped_at)
            assert values and all(map(math.isfinite, values)), expression

        def firing():
            alerts = ask_prometheus("alerts")["alerts"]
            return [alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"]

        assert not firing()
        (worker,) = workers_of(pod.main_process().pid)
        worker.kill()
        assert wait_for(firing, "an alert") == ["CisternWorkersRestarted"]


def test_compose_file_is_valid_and_its_parts_find_each_other():
    compose = DEPLOY / "compose"
    text = run("docker-compose", "--file", compose / "compose.yaml", "config", "--format=json")
    services = json.loads(text)["services"]
    build = services["cistern"]["build"]
    assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    files = {each["target"]: Path(each["source"]) for each in volumes if each["type"] == "bind"}
    assert all(path.is_file() for path in files.values())

    run("promtool", "check", "config", "--syntax-only", compose / "prometheus.yaml")
    config = load(files["/etc/prometheus/prometheus.yml"])
    assert [files[path] for path in config["rule_files"]] == [ALERTS]
    (job,) = config["scrape_configs"]
    assert f'job="{job["job_name"]}"' in ALERTS.read_text()
    (source,) = load(compose / "grafana" / "datasource.yaml")["datasources"]
    ports = {f"{name}:{s['ports'][0]['target']}" for name, s in services.items()}
    assert {*job["static_configs"][0]["targets"], source["url"].removeprefix("http://")} < ports


def test_workflow_passes_actionlint():
    run("actionlint", DEPLOY.parent / ".github" / "workflows" / "ci.yml")
