"""A real Prometheus, with the configuration in deploy/, scrapes a CPU server, an emulated GPU server and two shards."""

import json
import math
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
from support.emulator import gpu_server
from support.problems import LARGE, SMALL, assert_works, problem
from support.servers import Server, eventually, free_address
from support.tables import new_table, train
from support.tools import DEPLOY, fetch, manifests, run, running

from lossd.client import InvalidArgument, connect

pytestmark = pytest.mark.deploy

DASHBOARD = json.loads((DEPLOY / "grafana/lossd.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}


@pytest.fixture(scope="module")
def servers(tcp_server):
    with gpu_server() as gpu, Server("--shard", "0/2") as first, Server("--shard", "1/2") as second:
        yield tcp_server, gpu, first, second


@pytest.fixture(scope="module")
def query(servers, tmp_path_factory):
    """Gives the values of an expression, once Prometheus has seen the servers under load."""
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()
    shutil.copytree(DEPLOY / "prometheus", folder, dirs_exist_ok=True)
    config = folder / "prometheus.yml"
    targets = json.dumps([server.metrics_address for server in servers])
    as_the_pod_monitor_does = "\n        labels: {namespace: lossd, component: stateless}"
    text = config.read_text().replace("[lossd:9464]", targets + as_the_pod_monitor_does)
    config.write_text(text.replace("scrape_interval: 5s", "scrape_interval: 1s"))

    def query(expression):
        page = fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        return [float(series["value"][1]) for series in json.loads(page)["data"]["result"]] if page else []

    def load_until_seen():
        for some in servers[:1], servers[1:2], servers[2:]:
            with connect(shards=[each.address for each in some]) as client:
                assert_works(client, SMALL)
                assert_works(client, LARGE)
                table = train(client, new_table(client, "watched", exists="replace"))
                client.forward("embedding", input=[0, 1, 2], weight=table)
                for _ in some:
                    refused = client.futures.forward("relu", input=problem(*SMALL)[1])
                    assert isinstance(refused.exception(), InvalidArgument)
        return len(query('rate(lossd_requests_total{op="relu"}[1m]) > 0')) == len(servers)

    flags = f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"
    with running("prometheus", *flags):
        eventually(load_until_seen, 90)
        yield query


@pytest.mark.parametrize("expression", QUERIES.values(), ids=QUERIES)
def test_every_dashboard_query_returns_data(query, expression):
    values = query(expression.replace("$__rate_interval", "5m").replace("$instance", ".*"))
    assert any(map(math.isfinite, values)), values


def test_the_skew_is_the_busiest_shards_lookups_over_the_mean(query):
    [skew] = query(QUERIES["Skew of shards B"].replace("$__rate_interval", "5m").replace("$instance", ".*"))
    assert 1.1 < skew < 1.6  # shard 0 has two of the three rows


def test_the_dashboard_lists_each_server(query, servers):
    selector = re.fullmatch(r"label_values\((.*), instance\)", DASHBOARD["templating"]["list"][1]["query"])[1]
    assert len(query(f"count by (instance) ({selector})")) == len(servers)


def test_the_alerts_use_metrics_that_exist_and_are_quiet_on_sound_servers(query):
    names = set(re.findall(r"lossd_\w+", (DEPLOY / "prometheus/alerts.yml").read_text()))
    assert {name for name in names if query(name)} == names
    assert query('ALERTS{alertname!~"LossdAbsent|LossdQueueing"}') == []  # those see the start, and a slow machine


def test_the_autoscalers_query_gives_one_number_with_calls_and_without(query):
    [trigger] = manifests("autoscaling")["ScaledObject"]["spec"]["triggers"]
    [milliseconds] = query(trigger["metadata"]["query"])
    assert 0 < milliseconds < math.inf
    assert query(trigger["metadata"]["query"].replace("stateless", "idle")) == [0]


def test_promtool_finds_no_fault_with_the_metrics(query, servers):
    for server in servers:
        run("promtool", "check", "metrics", stdin=server.metrics_page())


def test_promtool_finds_no_fault_with_the_configuration():
    run("promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yml")


def test_each_alert_fires_when_it_should():
    cases = Path(__file__).with_name("alert_cases.yml")
    run("promtool", "test", "rules", cases)
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == set(alerts)
