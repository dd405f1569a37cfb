import json

import pytest
from support.servers import free_address
from typer.testing import CliRunner

from lossd.cli.app import app
from lossd.server import describe_ops


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--seconds", "0.01", *arguments], env={"COLUMNS": "200"})


def rows_from(server, *arguments):
    result = bench(server.address, "--metrics", server.metrics_address, "--json", *arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_there_is_a_row_for_each_shape_and_concurrency_and_its_times_add_up(server):
    before = server.metric("lossd_requests_total", rpc="CrossEntropy", code="OK")
    rows = rows_from(server, "--shape", "4x10", "--shape", "300 X 1000", "--concurrency", "1", "--concurrency", "3")
    assert [(row["shape"], row["concurrency"]) for row in rows] == [
        (s, c) for s in ("4x10", "300x1000") for c in (1, 3)
    ]
    for row in rows:
        parts = [row["wire_ms"], row["queue_ms"], row["compute_ms"]]
        assert min(parts[1:]) > 0
        assert sum(parts) == pytest.approx(row["mean_ms"])
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        # No more calls than callers can be under way at once.
        assert 0 < row["calls_per_second"] * row["mean_ms"] / 1000 <= row["concurrency"]
    server.wait_until_idle()
    served = server.metric("lossd_requests_total", rpc="CrossEntropy", code="OK") - before
    assert served > sum(row["calls"] for row in rows)  # by the warm-up


@pytest.mark.parametrize("op", [op.name for op in describe_ops()])
def test_every_op_has_a_workload(unix_server, op):
    small = ["--shape", "8x100x4", "--multi-hot"] if op == "embedding_bags" else []  # its default takes 1.4 GB
    [row] = rows_from(unix_server, "--op", op.upper(), "--dtype", "BFloat16", *small)
    assert (row["op"], row["dtype"]) == (op, "bfloat16")
    assert row["calls"] > 0


def test_it_calls_backward(tcp_server):
    before = tcp_server.metric("lossd_requests_total", rpc="Backward", op="prelu")
    [row] = rows_from(tcp_server, "--op", "prelu", "--shape", "3x4", "--backward")
    assert tcp_server.metric("lossd_requests_total", rpc="Backward", op="prelu") - before >= row["calls"]


@pytest.mark.parametrize("op", ["linear_cross_entropy", "embedding"])
def test_a_resident_weight_is_put_once_and_then_deleted(tcp_server, op):
    def counts():
        return tcp_server.metric("lossd_requests_total", rpc="Put"), tcp_server.metric("lossd_resident_parameters")

    puts, parameters = counts()
    assert len(rows_from(tcp_server, "--op", op, "--resident", "--concurrency", "1", "--concurrency", "2")) == 2
    assert counts() == (puts + 1, parameters)


def test_without_an_address_it_starts_a_server(monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    result = bench("--shape", "4x10")
    assert (result.exit_code, result.stderr) == (0, "")
    [row] = [line.split() for line in result.stdout.splitlines() if "4x10" in line]
    assert len(row) == 10
    assert "-" not in row


def test_without_metrics_it_leaves_out_the_split_and_says_why(tcp_server):
    result = bench(tcp_server.address, "--shape", "4x10", "--json")
    row = json.loads(result.stdout)
    assert (row["wire_ms"], row["queue_ms"], row["compute_ms"]) == (None, None, None)
    assert "--metrics" in result.stderr


def test_it_notices_the_metrics_of_another_server(tcp_server, unix_server):
    result = bench(tcp_server.address, "--metrics", unix_server.metrics_address, "--shape", "4x10", "--seconds", "0.3")
    assert "the metrics count 0 calls" in result.stderr


def test_a_refused_call_ends_the_run_after_the_rows_so_far(tcp_server):
    result = bench(tcp_server.address, "--op", "space_to_batch_nd", "--shape", "1x2x2x1", "--shape", "1x3x3x1")
    assert result.exit_code == 1
    assert "lossd: space_to_batch_nd: " in result.stderr
    assert "1x2x2x1" in result.stdout


def test_an_absent_server_is_a_failure():
    result = bench(free_address(), "--timeout", "0.2")
    assert result.exit_code == 1
    assert "cannot reach lossd" in result.stderr


@pytest.mark.parametrize(
    ("flag", "value", "hint"),
    [
        ("--op", "nll", "nll_loss"),
        ("--shape", "4x10x3", "rows x classes"),
        ("--shape", "0x10", "256x1000"),
        ("--shape", "wide", "256x1000"),
        ("--concurrency", "many", "integer"),
        ("--dtype", "int8", "bfloat16"),
    ],
)
def test_a_bad_value_is_a_usage_error(flag, value, hint):
    result = bench(flag, value)
    assert result.exit_code == 2
    assert flag in result.stderr
    assert hint in result.stderr


def test_a_shape_that_no_memory_holds_is_an_error_message(tcp_server):
    result = bench(tcp_server.address, "--shape", f"{2**40}x{2**40}")
    assert result.exit_code == 1
    assert "lossd: array is too big" in result.stderr
