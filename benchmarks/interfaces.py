"""Each way of doing a workload, forward and backward. A call gives the output and then the gradients."""

import numpy as np
import torch
from harness import as_torch

import lossd.client.torch as remote
from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import encode_attributes
from lossd.protos.lossd_pb2_grpc import LossServiceStub
from lossd.protos.tensors import dtype_of, encode_tensor

_LOSSES = "cross_entropy", "linear_cross_entropy", "nll_loss"


def _by_autograd(work, upstream, function):
    """A loss is summed, as in training. Other ops get a random upstream gradient."""

    def call():
        tensors = {name: as_torch(array).requires_grad_(name in work.learns) for name, array in work.inputs.items()}
        output = function(tensors)
        if work.op in _LOSSES:
            output.sum().backward()
        elif work.learns:
            output.backward(as_torch(upstream))
        return output.detach(), *[tensors[name].grad for name in work.learns]

    return call


def pytorch(work, upstream, peer):
    return _by_autograd(work, upstream, lambda tensors: peer(*tensors.values()))


def adapter(client, work, upstream):
    def function(tensors):
        if work.op in (*_LOSSES, "embedding", "embedding_bag"):
            return getattr(remote, work.op)(**tensors, **work.attributes, client=client)
        return remote.call(work.op, **tensors, **work.attributes, client=client)

    return _by_autograd(work, upstream, function)


def sdk(client, work, upstream):
    def fused():
        others = {name: array for name, array in work.inputs.items() if name != "input"}
        further = [f"grad_{name}" for name in work.learns[1:]]
        out = getattr(client, work.op)(work.inputs["input"], **others, outputs=further, **work.attributes)
        return out.loss, out.grad, *[out[name] for name in further]

    def in_two_calls():
        output = client.forward(work.op, **work.inputs, **work.attributes).output
        grads = work.learns and client.backward(work.op, upstream, **work.inputs, **work.attributes)
        return output, *[grads[name] for name in work.learns]

    return fused if work.op.endswith("cross_entropy") else in_two_calls


def _message(array):
    encode_tensor(array, message := pb.Tensor(), as_values=False)
    return message


def _array(message):
    return np.ndarray(tuple(message.shape), dtype_of(message.dtype), message.data)


def stubs(channel, work, upstream):
    stub, attributes = LossServiceStub(channel), encode_attributes(work.attributes)

    def call():
        inputs = {name: _message(array) for name, array in work.inputs.items()}
        if work.op == "cross_entropy":
            reply = stub.CrossEntropy(pb.CrossEntropyRequest(logits=inputs.pop("input"), **inputs, **work.attributes))
            return _array(reply.loss), _array(reply.grad)
        request = {"op": work.op, "inputs": inputs, "attributes": attributes}
        output = stub.Forward(pb.ForwardRequest(**request)).outputs["output"]
        grads = work.learns and stub.Backward(pb.BackwardRequest(**request, grad_output=_message(upstream))).gradients
        return _array(output), *[_array(grads[name]) for name in work.learns]

    return call


def check_alike(ours, theirs, dtype):
    """By the norm of the difference, since PyTorch sums 16-bit floats in 16 bits, and may overflow."""
    tolerance = {"float64": 1e-9, "float32": 1e-3}.get(dtype, 0.1)
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.shape == other.shape
        mine = mine if isinstance(mine, torch.Tensor) else as_torch(mine.copy())
        mine, other = (each.reshape(-1)[:: 1 + each.numel() // 2**20].double() for each in (mine, other))
        assert mine.isfinite().all()
        if dtype == "float16":
            mine, other = mine[other.isfinite()], other[other.isfinite()]
        assert (mine - other).norm() <= tolerance * other.norm(), f"{(mine - other).norm()} of {other.norm()}"
