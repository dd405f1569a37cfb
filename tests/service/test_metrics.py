import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.gates import on_unix
from support.problems import LARGE, SMALL, problem

from lossd.client import InvalidArgument, Spec


def test_every_family_is_exported_with_its_type(server, client):
    client.cross_entropy(*problem(*SMALL))
    types = {family.name: family.type for family in text_string_to_metric_families(server.metrics_page())}
    expected = {
        "counter": ["requests", "refusals"],
        "histogram": ["request_seconds", "queue_seconds", "compute_seconds", "batch_requests", "batch_rows"],
        "gauge": ["in_flight_bytes", "memory_limit_bytes", "shared_regions"],
    }
    assert types.items() >= {f"lossd_{name}": kind for kind, names in expected.items() for name in names}.items()


def test_calls_are_counted_by_rpc_op_and_code(gated, gated_client):
    def counts():
        gated.wait_until_idle()
        return [gated.metric("lossd_requests_total", rpc=rpc, op=op, code=code) for rpc, op, code in labels]

    labels = [
        ("CrossEntropy", "cross_entropy", "OK"),
        ("CrossEntropy", "cross_entropy", "INVALID_ARGUMENT"),
        ("Forward", "log_softmax", "OK"),
        ("Backward", "nll_loss", "OK"),
        ("InferShape", "log_softmax", "OK"),
    ]
    logits, target = problem(*SMALL)
    before, refused = counts(), gated.metric("lossd_refusals_total", reason="invalid_argument")
    gated_client.cross_entropy(logits, target)
    with pytest.raises(InvalidArgument):
        gated_client.cross_entropy(logits, target + 10)
    gated_client.forward("log_softmax", input=logits)
    gated_client.backward("nll_loss", 1.0, input=logits, target=target)
    gated_client.infer_shape("log_softmax", input=logits)
    assert counts() == [count + 1 for count in before]
    assert gated.metric("lossd_refusals_total", reason="invalid_argument") == refused + 1


@on_unix
def test_a_call_that_is_sent_again_with_room_for_its_results_counts_once(gated, gated_client):
    logits, target = problem(40_000, 2)
    before = gated.metric("lossd_requests_total", op="cross_entropy")
    gated_client.cross_entropy(logits, target, reduction="none")
    gated.wait_until_idle()
    assert gated.metric("lossd_requests_total", op="cross_entropy") == before + 1


def test_batches_are_measured_in_requests_and_rows(gated, gated_client):
    names = ["batch_requests_count", "batch_requests_sum", "batch_rows_sum", "request_seconds_count"]
    before = [gated.metric(f"lossd_{name}") for name in names]
    with gated.busy():  # with one call of one row
        for rows in 20, 30:
            gated.queue(gated_client.futures.cross_entropy, *problem(rows, 10))
    gated.wait_until_idle()
    assert [gated.metric(f"lossd_{name}") - old for name, old in zip(names, before, strict=True)] == [2, 3, 51, 3]


@pytest.mark.parametrize("phase", ["request", "queue", "compute"])
def test_time_buckets_rise_from_50_microseconds(gated, gated_client, phase):
    gated_client.cross_entropy(*problem(*LARGE))
    gated.wait_until_idle()
    buckets = [
        (float(sample.labels["le"]), sample.value)
        for family in text_string_to_metric_families(gated.metrics_page())
        for sample in family.samples
        if sample.name == f"lossd_{phase}_seconds_bucket" and sample.labels["op"] == "cross_entropy"
    ]
    bounds, counts = map(list, zip(*buckets, strict=True))
    assert (bounds[0], bounds[-1]) == (50e-6, float("inf"))
    assert (bounds, counts) == (sorted(set(bounds)), sorted(counts))
    assert 0 < gated.metric(f"lossd_{phase}_seconds_sum", op="cross_entropy") < float("inf")


def test_no_label_takes_a_callers_text(server, client):
    logits = problem(*SMALL)[0]
    for call in [
        client.futures.forward("telltale", input=logits),
        client.futures.forward("log_softmax", input=logits, telltale="telltale", outputs="telltale"),
        client.futures.infer_shape("telltale", input=Spec((2,), "float32")),
    ]:
        assert isinstance(call.exception(), InvalidArgument)
    assert server.metric("lossd_requests_total", op="unknown", rpc="InferShape")
    assert "telltale" not in server.metrics_page()
