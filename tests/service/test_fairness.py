import grpc
import numpy as np
import pytest
from support.gates import MEMORY_LIMIT
from support.problems import SMALL, assert_solves, assert_works, problem
from support.servers import eventually
from support.wire import call_frame, header, open_channel, raw_stream

from lossd.client import connect
from lossd.protos import lossd_pb2 as pb


def test_a_flood_of_calls_leaves_room_for_a_caller_that_holds_less(gated, gated_client):
    """Each call of the flood that ends is replaced at once, so without help the large call would never fit."""
    large, ids = problem(8000, 1000), iter(range(10_000))

    def start_upload():
        flood.send(pb.CallFrame(id=(call_id := next(ids)), header=header((500, 1000), (500,)), data=[b"", b""]))
        return call_id

    def is_admitted(call_id):
        flood.send(pb.CallFrame(id=next(ids)))  # is refused in any case, after the call has been judged
        if admitted := flood.reply().id != call_id:
            return admitted
        return not flood.reply()

    with open_channel(gated.address) as channel, raw_stream(channel) as flood:
        held = []
        while is_admitted(call_id := start_upload()):
            held.append(call_id)
        assert gated.metric("lossd_in_flight_bytes") > 0.8 * MEMORY_LIMIT
        refusals = gated.metric("lossd_refusals_total", reason="overloaded")
        future = gated_client.futures.cross_entropy(*large)
        eventually(lambda: gated.metric("lossd_refusals_total", reason="overloaded") > refusals)
        while held and not future.done():
            flood.send(cancels=[held.pop(0)])
            assert flood.reply().error.reason == "CANCELLED"
            if is_admitted(call_id := start_upload()):
                held.append(call_id)
        assert_solves(future.result(), *large)


def test_callers_that_stop_reading_or_sending_lose_their_memory_to_one_that_needs_it(gated, gated_client):
    zeros, large = (np.zeros((3000, 1000), np.float32), np.zeros(3000, np.int64)), problem(13_000, 1000)
    small_window = ("grpc.http2.bdp_probe", 0)
    with open_channel(gated.address, small_window) as channel, raw_stream(channel) as deaf, raw_stream(channel) as mute:
        deaf.send(call_frame(1, *zeros))
        mute.send(pb.CallFrame(id=1, header=header((4000, 1000), (4000,)), data=[b"", b""]))
        eventually(lambda: gated.metric("lossd_in_flight_bytes") > 28e6)
        assert_works(gated_client)
        assert_solves(gated_client.cross_entropy(*large), *large)
        for stream in deaf, mute:
            with pytest.raises(grpc.RpcError) as caught:
                stream.rest()
            assert "stopped reading or sending" in caught.value.details()


def test_a_caller_that_never_reads_is_not_read_from(tcp_server):
    def refused():
        return tcp_server.metric("lossd_refusals_total", reason="invalid_argument")

    def messages():
        for start in range(0, 200_000, 1000):
            yield pb.StreamRequest(frames=[{"id": start + index} for index in range(1000)]).SerializeToString()

    before, logged = refused(), len(tcp_server.log())
    with open_channel(tcp_server.address, ("grpc.http2.bdp_probe", 0)) as channel:
        rpc = channel.stream_stream("/lossd.v1.LossService/Stream")(messages())
        with connect(tcp_server.address) as client:
            eventually(lambda: "unknown op" in tcp_server.log()[logged:])
            for _ in range(300):  # the server reads one of the flood's messages for each, as long as it does
                assert_works(client, SMALL)
        rpc.cancel()
    tcp_server.wait_until_idle()
    assert 0 < refused() - before < 20_000


def test_a_message_with_too_many_calls_is_refused(stream):
    stream.send(*[pb.CallFrame(id=call_id) for call_id in range(2**16 + 1)])
    with pytest.raises(grpc.RpcError, match="the limit is 65536"):
        stream.reply()
