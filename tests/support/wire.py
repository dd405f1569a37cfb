"""The protocol as a caller without the SDK speaks it: through the generated classes alone."""

import contextlib
import queue

import grpc
import numpy as np
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from lossd.protos import lossd_pb2 as pb

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


def open_channel(address, *options):
    plain = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, [*plain, ("grpc.max_receive_message_length", -1), *options])


def health(address, service=""):
    with open_channel(address, ("grpc.initial_reconnect_backoff_ms", 100)) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=60, wait_for_ready=True).status


def dtype_code(array):
    return pb.Dtype.Value(f"DTYPE_{array.dtype.name.upper()}")


def tensor(array):
    return pb.Tensor(dtype=dtype_code(array), shape=array.shape, data=array.tobytes())


def array_of(message, data=None):
    """From a Tensor, or from a TensorSpec and its bytes."""
    dtype = pb.Dtype.Name(message.dtype).removeprefix("DTYPE_").lower()
    return np.frombuffer(message.data if data is None else data, dtype).reshape(message.shape)


def reason(error):
    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(error).details[0].Unpack(info)
    return info.reason


def header(logits_shape, target_shape):
    inputs = [
        pb.TensorSpec(name="input", dtype=pb.DTYPE_FLOAT32, shape=logits_shape),
        pb.TensorSpec(name="target", dtype=pb.DTYPE_INT64, shape=target_shape),
    ]
    return pb.CallHeader(method=pb.METHOD_CROSS_ENTROPY, op="cross_entropy", inputs=inputs).SerializeToString()


def call_frame(call_id, logits, target, **fields):
    inline = {"header": header(logits.shape, target.shape), "data": [logits.tobytes(), target.tobytes()]}
    return pb.CallFrame(id=call_id, **inline | fields)


class RawStream:
    """A Stream RPC on which a test writes any message, and reads the replies one by one."""

    def __init__(self, channel):
        self._outgoing = queue.SimpleQueue()
        start = channel.stream_stream("/lossd.v1.LossService/Stream", None, pb.StreamResponse.FromString)
        self.rpc = start(iter(self._outgoing.get, None), timeout=60)
        self._frames = (frame for message in self.rpc for frame in message.frames)

    def write(self, message):
        self._outgoing.put(message)

    def send(self, *frames, **fields):
        self.write(pb.StreamRequest(frames=frames, **fields).SerializeToString())

    def finish(self):
        self._outgoing.put(None)

    def reply(self):
        return next(self._frames)

    def rest(self):
        self.finish()
        return list(self._frames)


@contextlib.contextmanager
def raw_stream(channel):
    stream = RawStream(channel)
    try:
        yield stream
    finally:
        stream.finish()
        stream.rpc.cancel()
