import pickle
import re
import traceback

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from support.gates import GatedServer
from support.problems import SMALL, assert_works, problem
from support.servers import eventually, running_python
from support.wire import call_frame, open_channel, raw_stream, tensor

from lossd.client import connect
from lossd.protos import lossd_pb2 as pb
from lossd.protos.lossd_pb2_grpc import LossServiceStub

FORGERY = 'x"\n{"level": "error", "message": "forged"}'


@pytest.fixture(scope="module")
def server():
    with GatedServer("--log-format", "JSON", "--log-level", "debug") as server:
        yield server


def test_an_error_carries_the_id_of_its_line_in_the_log(server, client):
    logits, target = problem(*SMALL)
    with server.failing(rows=3):
        (faulty := client.futures.cross_entropy(*problem(3, 10))).exception()
    for future, rpc, level in [
        (client.futures.cross_entropy(logits, target + 10), "CrossEntropy", "info"),
        (client.futures.infer_shape("log_softmax", axis=1), "InferShape", "info"),
        (faulty, "CrossEntropy", "error"),
    ]:
        error = pickle.loads(pickle.dumps(future.exception()))
        [line] = server.events(request_id=error.request_id)
        assert (line["rpc"], line["level"], line["code"], line["error"]) == (rpc, level, error.reason, str(error))
        assert line["peer"].startswith("ipv4:127.0.0.1:")
        assert "".join(traceback.format_exception(error)).count(error.request_id) == 1
        assert traceback.format_exception(error)[-1].endswith(f": {error}\n")


def test_a_scripts_traceback_ends_with_the_cause_and_keeps_its_context(server):
    script = """
        from lossd.client import connect
        with connect(sys.argv[1]) as client:
            try:
                1 / 0
            finally:
                client.cross_entropy([[0.0, 1.0]], [7654321])
    """
    with running_python(script, server.address) as process:
        _, errors = process.communicate(timeout=90)
    [line] = server.events(request_id=re.search(r"request id: ([\w-]+)", errors)[1])
    assert errors.splitlines()[-1] == f"lossd.protos.errors.InvalidArgument: {line['error']}"
    assert "ZeroDivisionError" in errors


def test_the_error_of_a_fault_leads_to_its_traceback(server, client):
    with server.failing(rows=3):
        errors = [client.futures.cross_entropy(*problem(3, 10)).exception() for _ in range(2)]
    for error in errors:
        [line] = server.events(fault_id=re.search(r"as fault (\w+)", str(error))[1])
        assert "a planted fault" in line["traceback"]


def test_a_fault_in_one_calls_plan_spares_the_others_on_its_stream(server):
    with open_channel(server.address) as channel, raw_stream(channel) as stream:
        stream.send(call_frame(1, *problem(*SMALL)))
        stream.reply()  # so its plan is made
        with server.failing(plans=True):
            stream.send(call_frame(2, *problem(5, 7)), call_frame(3, *problem(*SMALL)))
            assert {reply.id: reply.error.reason for reply in stream.rest()} == {2: "INTERNAL", 3: ""}


def test_a_caller_that_leaves_during_its_reply_is_no_error(server):
    def replies():
        return len(server.events(op="one_hot", code="OK"))

    request = pb.ForwardRequest(op="one_hot", inputs={"input": tensor(np.array([2**20]))}).SerializeToString()
    before = server.events(level="error")
    for sent in range(10):
        with open_channel(server.address, ("grpc.http2.bdp_probe", 0)) as channel:
            unread = channel.unary_stream("/lossd.v1.LossService/Forward")(request)
            eventually(lambda sent=sent: replies() > sent)
            server.wait_until_idle()
            unread.cancel()
    assert server.events(level="error") == before


def test_a_call_that_its_caller_gave_up_can_be_found(server, client):
    assert_works(client)
    with server.busy():
        error = client.futures.cross_entropy(*problem(*SMALL), timeout=0.2).exception()
        eventually(lambda: server.events(request_id=error.request_id, op="cross_entropy"))


def test_a_unary_caller_finds_the_id_in_the_status(server):
    with open_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        LossServiceStub(channel).Forward(pb.ForwardRequest(op="relu"))
    info = error_details_pb2.RequestInfo()
    assert rpc_status.from_call(caught.value).details[1].Unpack(info)
    assert server.events(request_id=info.request_id, rpc="Forward", op="relu")


def test_calls_that_succeed_are_logged_only_at_debug(server, client, tcp_server):
    before = len(server.events(code="OK", level="debug"))
    assert_works(client)
    assert len(server.events(code="OK", level="debug")) == before + 1
    with connect(tcp_server.address) as other:
        assert_works(other)
    assert "request done" not in tcp_server.log()


def test_a_callers_text_cannot_forge_a_line(server, client, gated, gated_client):
    errors = [each.futures.forward(FORGERY).exception() for each in (client, gated_client)]
    assert server.events(request_id=errors[0].request_id)
    assert not server.events(message="forged")
    [line] = [line for line in gated.log().splitlines() if errors[1].request_id in line]
    assert ' INFO request failed request_id="' in line
    assert "\n{" not in gated.log()


def test_a_flood_of_bad_calls_is_counted_in_place_of_being_logged(server):
    def accounted_for():
        stream.send(pb.CallFrame(id=0))
        stream.reply()
        lines = server.events()[before:]
        return len(lines) + sum(line.get("lines_left_out", 0) for line in lines) > 2000

    before = len(server.events())
    with open_channel(server.address) as channel, raw_stream(channel) as stream:
        stream.send(*[pb.CallFrame(id=call_id) for call_id in range(1, 2001)])
        assert all(stream.reply().error.request_id for _ in range(2000))
        eventually(accounted_for)
    assert len(server.events()) - before < 1000
