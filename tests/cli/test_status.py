import json
import re
import signal
import subprocess
import sys

import pytest
from support.certificates import mount, new_identity, tls_flags
from support.problems import SMALL, assert_works, problem
from support.servers import Server, clean_environment, eventually, free_address
from support.tables import new_table, train
from typer.testing import CliRunner

from lossd.cli.app import app
from lossd.cli.reporting import metrics_pages
from lossd.cli.samples import Samples
from lossd.client import InvalidArgument, connect


def status(*arguments, env=None):
    return CliRunner().invoke(app, ["status", "--interval", "0.01", *arguments], env={"COLUMNS": "200", **(env or {})})


def test_it_shows_health_the_device_and_each_op(server, client):
    assert_works(client)
    server.wait_until_idle()
    result = status("--metrics", server.metrics_address, env={"LOSSD_ADDRESS": server.address})
    assert result.exit_code == 0, result.output
    for part in f"{server.address} is SERVING", "cpu with", "In the last 0.01 s: no calls", "cross_entropy", "p99":
        assert part in result.output


def test_it_lists_a_runs_parameters_with_their_names_as_text(tcp_server):
    arguments = tcp_server.address, "--metrics", tcp_server.metrics_address, "--run", "status"
    with connect(tcp_server.address, run="status") as client:
        head = client.put("[red]head", problem(300, 20)[0])
        output, report = status(*arguments).output, json.loads(status(*arguments, "--json").output)
        client.delete(head)
    assert re.search(r"'\[red\]head' +\(300, 20\) +float32 +no +0 +23.44 KiB", output)
    facts = {"name": head.name, "shape": [300, 20], "dtype": "float32", "trainable": False, "steps": 0, "bytes": 24000}
    assert report["parameters"] == {tcp_server.address: [facts]}
    assert report["servers"][0]["resident_bytes"] >= 24000


def test_it_shows_rows_and_steps(tcp_server):
    def tables():
        tcp_server.wait_until_idle()
        return json.loads(status(*arguments, "--json").output)["tables"]["since_start"]

    arguments = tcp_server.address, "--metrics", tcp_server.metrics_address
    before = tables()
    with connect(tcp_server.address, run="rows") as client:
        table = train(client, new_table(client))
        client.forward("embedding", input=[0, 0, 1], weight=table)
        client.delete(table)
    after = tables()
    assert [after[name] - before[name] for name in ("rows_looked_up", "distinct_rows", "steps")] == [3, 1, 1]
    assert 0 < after["step_p50_ms"] <= after["step_p99_ms"]
    assert "rows looked up" in status(*arguments).output


def test_it_shows_each_shard_and_says_which_is_missing(three_shards):
    pages = [each.metrics_address for each in three_shards.servers]
    variables = {"LOSSD_SHARDS": ",".join(three_shards.addresses)}
    arguments = "--metrics", ",".join(pages[::-1]), "--run", "skew"
    before = json.loads(status(*arguments, "--json", env=variables).output)["shards"]
    with connect(shards=three_shards.addresses, run="skew") as client:
        table = client.put("table", problem(301, 256)[0])
        shown, after = (
            status(*arguments, env=variables),
            json.loads(status(*arguments, "--json", env=variables).output)["shards"],
        )
        client.delete(table)
    assert [(each["shard"], each["metrics"]) for each in after] == list(zip(["0/3", "1/3", "2/3"], pages, strict=True))
    assert [new["rows"] - old["rows"] for old, new in zip(before, after, strict=True)] == [101, 100, 100]
    assert all(100 * 1024 < each["resident_bytes"] < each["memory_limit_bytes"] for each in after)
    assert shown.exit_code == 0, shown.output
    assert re.search(rf"2/3 +{pages[2]} +\d+ ", shown.output)
    assert re.findall(r"'table' +\(301, 256\).* (\d+ KiB)", shown.output) == ["301 KiB"]
    lacking = status("--metrics", ",".join(pages[::2]), env=variables)
    assert (lacking.exit_code, "none of these servers is shard 1/3" in lacking.output) == (1, True)


def test_it_takes_credentials_from_the_variables_and_says_when_the_token_is_wrong(tmp_path):
    mount(tmp_path, **new_identity("127.0.0.1"))
    with Server(*tls_flags(tmp_path), env={"LOSSD_TOKEN": "right"}) as server:
        variables = {"LOSSD_TLS_CA": str(tmp_path / "ca")}
        right, wrong = (
            status(server.address, "--metrics", server.metrics_address, env={**variables, "LOSSD_TOKEN": token})
            for token in ("right", "wrong")
        )
    assert (right.exit_code, wrong.exit_code) == (0, 1)
    assert "is SERVING" in wrong.output
    assert "token" in wrong.output


def test_replicas_are_added_up(tcp_server, unix_server):
    servers = tcp_server, unix_server
    for server in servers:
        with connect(server.address) as client:
            assert_works(client)
        server.wait_until_idle()
    pages = ",".join(server.metrics_address for server in servers)
    report = json.loads(status(f"{tcp_server.address}, {unix_server.address}", "--metrics", pages, "--json").output)
    assert report["health"] == {server.address: "SERVING" for server in servers}
    assert len(report["servers"]) == 2
    calls = sum(server.metric("lossd_requests_total", op="cross_entropy") for server in servers)
    assert report["since_start"]["cross_entropy"]["calls"] == calls


def test_watching_reports_each_call_once_and_outlives_the_server():
    with Server("--threads", 3, "--memory-limit", "1GB") as server, connect(server.address) as client:
        flags = "--metrics", server.metrics_address, "--watch", "--json", "--interval", "0.05"
        command = [sys.executable, "-P", "-m", "lossd.cli", "status", server.address, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as watcher:
            reports = []

            def next_report():
                reports.append(json.loads(watcher.stdout.readline()))
                return reports[-1]

            try:
                facts = next_report()["servers"][0]
                logits, target = problem(*SMALL)
                with pytest.raises(InvalidArgument):
                    client.cross_entropy(logits, target + 10)
                for _ in range(5):
                    client.cross_entropy(logits, target)
                eventually(lambda: next_report()["since_start"].get("cross_entropy", {}).get("calls") == 6)
                server.process.kill()
                eventually(lambda: next_report()["health"] == {server.address: "UNREACHABLE"})
            finally:
                watcher.send_signal(signal.SIGINT)
    assert (facts["device"], facts["threads"], facts["memory_limit_bytes"]) == ("cpu", 3, 10**9)
    recent = [report["recent"]["cross_entropy"] for report in reports if report["recent"]]
    assert [sum(figures[key] for figures in recent) for key in ("calls", "errors")] == [6, 1]
    assert 0 < recent[-1]["p50_ms"] <= recent[-1]["p99_ms"]
    assert watcher.returncode == 130


def test_an_absent_server_is_a_failure_with_its_cause():
    address = free_address()
    result = status(address, "--metrics", address)
    assert result.exit_code == 1
    for part in f"{address} is UNREACHABLE", "cannot reach lossd", "Connection refused":
        assert part in result.output


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [("", "only beside the default"), ("9464", "not HOST:PORT"), ("{address}", "cannot read metrics")],
)
def test_health_is_shown_without_metrics(tcp_server, metrics, cause):
    result = status(tcp_server.address, "--metrics", metrics.format(address=tcp_server.address))
    assert result.exit_code == 1
    for part in "is SERVING", cause, "--metrics":
        assert part in result.output


def test_the_default_port_leads_to_the_default_metrics_port_of_each_host_once():
    assert metrics_pages("localhost:50051,127.0.0.1:50051,[::1]:50051", None) == ["127.0.0.1:9464", "[::1]:9464"]


def test_quantiles_are_interpolated_in_their_bucket():
    up_to = {"1.0": 0, "2.0": 4, "4.0": 4, "8.0": 9, "+Inf": 10}
    buckets = {("time_bucket", frozenset([("le", bound)])): count for bound, count in up_to.items()}
    samples = Samples({**buckets, ("time_count", frozenset()): 10})
    assert [samples.quantile(share, "time") for share in (0.2, 0.5, 0.99)] == pytest.approx([1.5, 4.8, 8])


def test_after_a_restart_all_that_is_counted_is_new():
    def reading(uptime, calls):
        return Samples({("lossd_uptime_seconds", frozenset()): uptime, ("calls", frozenset()): calls})

    assert reading(61, 40).since(reading(60, 30)).total("calls") == 10
    assert reading(1, 40).since(reading(60, 30)).total("calls") == 40
