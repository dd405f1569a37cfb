import grpc
import numpy as np
import pytest
from support.problems import assert_solves, problem
from support.wire import array_of, reason, tensor

from lossd.client import Results
from lossd.protos import lossd_pb2 as pb

LOG_PROBABILITIES, TARGET = np.array([[-1, -2], [-3, -4]], np.float32), np.array([0, 1])
INPUTS = {"input": tensor(LOG_PROBABILITIES), "target": tensor(TARGET)}


def refusal(rpc, request):
    with pytest.raises(grpc.RpcError) as caught:
        rpc(request)
    return caught.value


def test_forward(stub):
    request = pb.ForwardRequest(op="nll_loss", inputs=INPUTS, attributes={"reduction": pb.Attribute(text="none")})
    outputs = stub.Forward(request).outputs
    assert {name: array_of(each).tolist() for name, each in outputs.items()} == {"output": [1, 4], "total_weight": 2}


def test_backward(stub):
    gradients = stub.Backward(pb.BackwardRequest(op="nll_loss", inputs=INPUTS, grad_output=tensor(np.array(3.0))))
    assert {name: array_of(each).tolist() for name, each in gradients.gradients.items()} == {
        "input": [[-1.5, 0], [0, -1.5]]
    }


@pytest.mark.parametrize("shape", [(4, 10), (1311, 1000)], ids=["small", "past gRPC's default of 4 MiB"])
def test_cross_entropy(stub, shape):
    logits, target = problem(*shape)
    reply = stub.CrossEntropy(pb.CrossEntropyRequest(logits=tensor(logits), target=tensor(target)))
    assert [field.name for field, _ in reply.ListFields()] == ["loss", "grad", "total_weight"]
    assert_solves(Results({"loss": array_of(reply.loss), "grad": array_of(reply.grad)}), logits, target)


def test_every_field_of_cross_entropy_means_what_it_does_in_the_sdk(stub, client, rng):
    logits, target = rng.standard_normal((2, 3, 4)), np.array([[0, 1, 2], [3, 0, 1]])
    tensors = {"weight": rng.random(4), "sample_weight": rng.random((2, 3)), "grad_output": np.array(0.5)}
    options = {"reduction": "mean", "ignore_index": 0, "denominator": 5, "axis": -1, "label_smoothing": 0.1}
    options |= {"z_loss": 0.01, "softcap": 3, "logit_scale": 2, "outputs": ["lse", "argmax", "entropy"]}
    tensors |= {"logits": logits, "target": target}
    reply = stub.CrossEntropy(pb.CrossEntropyRequest(**{k: tensor(v) for k, v in tensors.items()}, **options))
    for name, expected in client.cross_entropy(**tensors, **options).items():
        np.testing.assert_array_equal(array_of(getattr(reply, name)), expected, strict=True)


def test_infer_shape(stub):
    logits = pb.TensorSpec(name="input", dtype=pb.DTYPE_FLOAT16, shape=[-1, 10])
    [output] = stub.InferShape(pb.InferShapeRequest(op="log_softmax", inputs=[logits])).outputs
    assert output == pb.TensorSpec(name="output", dtype=pb.DTYPE_FLOAT16, shape=[-1, 10])


def test_list_ops(stub):
    ops = {op.name: op for op in stub.ListOps(pb.ListOpsRequest()).ops}
    assert ops.keys() >= {"nll_loss", "cross_entropy", "log_softmax"}
    assert [each.name for each in ops["nll_loss"].inputs if not each.optional] == ["input", "target"]
    assert all(op.doc and op.outputs[0].name == "output" for op in ops.values())


def test_a_request_in_plain_numbers_is_answered_in_plain_numbers(stub):
    logits = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=[1, 2], values=[0, 0])
    reply = stub.CrossEntropy(pb.CrossEntropyRequest(logits=logits, target=tensor(np.array([1]))))
    assert reply.grad == pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=[1, 2], values=[0.5, -0.5])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": bytes(15)}, "target has 15 bytes, but shape (2,) of int64 needs 16"),
        ({}, "target has 0 bytes"),
        ({"values": [0]}, "target has 1 values, but shape (2,) needs 2"),
        ({"values": [0, 0.5]}, "0.5, which int64 cannot hold"),
        ({"values": [0, float("nan")]}, "nan, which int64 cannot hold"),
        ({"values": [0, 256], "dtype": pb.DTYPE_UINT8}, "256.0, which uint8 cannot hold"),
        ({"values": [0, 1], "data": bytes(16)}, "both data and values"),
        ({"dtype": 0}, "no known dtype"),
        ({"dtype": 99}, "no known dtype"),
        ({"shape": [-1]}, "only InferShape takes unknown sizes"),
        ({"shape": [-2]}, "which no array can have"),
        ({"shape": [2**62, 2**62, 0]}, "which no array can have"),
        ({"shape": [1] * 17}, "17 axes, but the limit is 16"),
    ],
)
def test_a_malformed_tensor_is_an_invalid_argument(stub, fields, message):
    target = pb.Tensor(**{"dtype": pb.DTYPE_INT64, "shape": [2]} | fields)
    error = refusal(stub.Forward, pb.ForwardRequest(op="nll_loss", inputs=INPUTS | {"target": target}))
    assert (error.code(), reason(error)) == (grpc.StatusCode.INVALID_ARGUMENT, "INVALID_ARGUMENT")
    assert message in error.details()


@pytest.mark.parametrize("rpc", ["Forward", "Backward", "CrossEntropy", "InferShape", "ListOps"])
def test_bytes_that_are_no_request_are_an_invalid_argument(channel, rpc):
    error = refusal(channel.unary_unary(f"/lossd.v1.LossService/{rpc}"), b"\xff\xff\xff")
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert f"{rpc}Request" in error.details()


@pytest.mark.parametrize("name", ["x" * 100_000, "\N{SNOWMAN}" * 33_000], ids=["ascii", "unicode"])
def test_a_very_long_name_gets_the_real_status_with_a_short_message(stub, name):
    for request in [
        pb.ForwardRequest(op=name),
        pb.ForwardRequest(op="nll_loss", inputs={name: INPUTS["input"]}),
        pb.ForwardRequest(op="nll_loss", inputs=INPUTS, attributes={name: pb.Attribute(flag=True)}),
        pb.ForwardRequest(op="nll_loss", inputs=INPUTS, attributes={"reduction": pb.Attribute(text=name)}),
        pb.ForwardRequest(op="nll_loss", inputs=INPUTS, outputs=[name]),
    ]:
        error = refusal(stub.Forward, request)
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert len(error.details()) < 1000


def test_a_request_with_very_many_problems_gets_the_real_status(stub):
    names = [f"{index}{'%' * 60}" for index in range(300)]
    inputs, attributes = dict.fromkeys(names, pb.Tensor()), dict.fromkeys(names, pb.Attribute())
    error = refusal(stub.Forward, pb.ForwardRequest(op="nll_loss", inputs=inputs, attributes=attributes, outputs=names))
    assert reason(error) == "INVALID_ARGUMENT"
