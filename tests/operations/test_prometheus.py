"""The shipped monitoring files, against a real Prometheus."""

import json
import math
import re
import shutil
import socket
from functools import partial
from typing import Any
from urllib.parse import urlencode

import yaml
from harness import API_KEY, ROOT, Cluster, eventually, fetch, free_port, repeating, run

MONITORING = ROOT / "ops/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


def test_every_alert_passes_a_unit_test() -> None:
    run("promtool", "test", "rules", MONITORING / "alerts.test.yml")
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def start_prometheus(cluster: Cluster) -> str:
    """With the shipped config, changed only in the coordinator's address, the key's path and the intervals."""
    (cluster.folder / "api-key").write_text(API_KEY + "\n")
    config = (MONITORING / "prometheus.yml").read_text().replace("/run/secrets", str(cluster.folder))
    config = config.replace("coordinator:8000", cluster.url.removeprefix("http://"))
    path, address = cluster.folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
    path.write_text(re.sub(r"_interval: \d+s", "_interval: 1s", config))
    shutil.copy(MONITORING / "alerts.yml", cluster.folder)
    run("promtool", "check", "config", path)
    data = cluster.folder / "data"
    cluster.start(
        "prometheus", f"--config.file={path}", f"--storage.tsdb.path={data}", f"--web.listen-address={address}"
    )
    return f"http://{address}/api/v1"


def test_prometheus_finds_the_stages_and_answers_every_query_of_the_dashboard(cluster: Cluster) -> None:
    stages = [cluster.stage("--metrics=127.0.0.1:0"), cluster.stage(), cluster.stage()]
    cluster.serve(cluster.roomy_model(), stages, "--speculate=ngram")
    api = start_prometheus(cluster)

    def query(expression: str) -> Any:
        expression = expression.replace("$__rate_interval", "20s").replace("$__range", "5m")
        result = json.loads(fetch(f"{api}/query?{urlencode({'query': expression})}"))["data"]["result"]
        return [series for series in result if math.isfinite(float(series["value"][1]))]

    def stages_where(expression: str) -> set[str]:
        return {series["metric"]["stage"] for series in query(expression)}

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    assert len(expressions) > 40
    with repeating(lambda: cluster.complete(64)):
        eventually(
            "three busy stages", lambda: stages_where("rate(baton_stage_busy_seconds_total[20s]) > 0") == {*stages}
        )
        eventually("the coordinator", lambda: query("baton_ready == 1"))
        # A failover, so that the panels about it have something to show.
        cluster.stages[stages[2]].kill()
        eventually("a lost target", lambda: stages_where("up == 0") == {stages[2]})
        for expression in expressions:
            eventually(expression, partial(query, expression))
        eventually("an alert", lambda: query('ALERTS{alertname="BatonFailover", alertstate="firing"}'))

    targets = json.loads(fetch(f"{api}/targets"))["data"]["activeTargets"]
    texts = [fetch(target["scrapeUrl"]) for target in targets if target["health"] == "up"]
    assert len(texts) == 3
    for text in texts:
        run("promtool", "check", "metrics", stdin=text)
    # The alerts' unit tests make up their series, so they can't show that the names are real.
    for name in re.findall(r"baton_\w+", " ".join(rule["expr"] for rule in RULES)):
        assert query(name), name
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in re.findall(r"# TYPE baton_(\w+)", "".join(texts)) if f"`{name}`" not in manual] == []


def test_a_stages_own_port_is_scraped_without_the_key(cluster: Cluster) -> None:
    port = free_port()
    stage = cluster.stage(f"--metrics=127.0.0.1:{port}")
    cluster.serve(cluster.roomy_model(), [stage])
    # It stays a target while it is absent, and this test takes its place.
    cluster.stages[stage].kill()
    cluster.stages[stage].wait()
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.settimeout(120)
        start_prometheus(cluster)
        with listener.accept()[0] as scrape:
            head = scrape.recv(65536).decode()
    assert head.startswith("GET /metrics ") and head.endswith("\r\n\r\n")
    assert API_KEY not in head and "authorization" not in head.lower()
