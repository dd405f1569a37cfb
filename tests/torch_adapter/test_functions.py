"""The functions and modules, against PyTorch's."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.parity import both, check_parity, labelled
from support.servers import run_python
from torch.testing import assert_close

import lossd.client.torch as remote
from lossd.client import DeadlineExceeded, InvalidArgument

FLOATS = pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
LOSSES = pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
REDUCTIONS = "mean", "sum", "none"


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


@pytest.mark.parametrize(
    "name", ["cross_entropy", "nll_loss", "log_softmax", "embedding", "embedding_bag", "CrossEntropyLoss", "NLLLoss"]
)
def test_signatures_begin_as_pytorchs(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(remote, name)) == positional(getattr(F if name.islower() else torch.nn, name))


@FLOATS
@LOSSES
@pytest.mark.parametrize("shape", [(5,), (7, 5), (1, 5), (3, 5, 2, 4), (0, 5)], ids=str)
def test_losses_of_labels(client, name, shape, dtype):
    target = torch.randint(5, shape[:1] + shape[2:] if shape[1:] else ())
    for reduction in REDUCTIONS:
        check_parity(client, name, leaf(*shape, dtype=dtype), target, reduction=reduction)
        weight = torch.rand(5).to(dtype)
        check_parity(client, name, leaf(*shape, dtype=dtype), target, weight, ignore_index=2, reduction=reduction)


@FLOATS
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_probabilities_get_a_gradient_too(client, reduction, dtype):
    for learns in True, False:
        logits, target = leaf(3, 5, 4, dtype=dtype).requires_grad_(learns), torch.rand(3, 5, 4).to(dtype)
        check_parity(client, "cross_entropy", logits, target.requires_grad_(), reduction=reduction, label_smoothing=0.1)


def test_wider_probabilities_widen_the_loss(client):
    check_parity(client, "cross_entropy", leaf(3, 5, dtype=torch.bfloat16), torch.rand(3, 5))


@LOSSES
@pytest.mark.parametrize("options", [{"size_average": False}, {"reduce": False}, {"size_average": True}], ids=str)
def test_the_legacy_arguments_work_and_warn(client, name, options):
    losses, problem = [], labelled()
    for function in both(name, client):
        with pytest.warns(UserWarning, match="size_average and reduce"):
            losses.append(function(*problem, reduction="sum", **options))
    assert_close(*losses)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss"])
@pytest.mark.parametrize("flag", ["size_average", "reduce"])
def test_a_text_is_no_legacy_flag(client, name, flag):
    with pytest.raises(InvalidArgument, match=f"{flag} must be True or False; got 'false'"):
        getattr(remote, name)(*labelled() if name.islower() else (), client=client, **{flag: "false"})


@pytest.mark.parametrize(
    ("name", "extras"), [("nll_loss", {}), ("cross_entropy", {"z_loss": 0.1, "softcap": 3, "logit_scale": 0.7})]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"denominator": torch.tensor(9)},
        {"denominator": 0},
        {"reduction": "None"},
        {"reduction": None, "ignore_index": None},
    ],
)
def test_further_options_give_what_the_sdk_gives(client, name, extras, options):
    logits, target = leaf(2, 3, 5), torch.tensor([[0, 1, -100], [4, 4, 2]], dtype=torch.int8)
    options = {"axis": -1, "weight": [1, 2, 3, 4, 5], "sample_weight": np.arange(6).reshape(2, 3), **extras, **options}
    loss, total = getattr(remote, name)(logits, target, outputs="total_weight", client=client, **options)
    upstream = torch.randn_like(loss)
    loss.backward(upstream)
    assert (total.item(), total.requires_grad) == (16, False)
    expected = client.forward(name, input=logits, target=target, **options).output
    assert_close(loss, torch.from_numpy(expected), equal_nan=True)
    assert_close(logits.grad.numpy(), client.backward(name, upstream, input=logits, target=target, **options).input)


@pytest.mark.parametrize("learns", [True, False])
def test_further_outputs_come_in_the_order_asked(client, learns):
    logits, target = labelled()
    _, lse, argmax = remote.cross_entropy(
        logits.requires_grad_(learns), target, outputs=["lse", "argmax"], client=client
    )
    assert_close([lse, argmax], [logits.logsumexp(1), logits.argmax(1)])


@LOSSES
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "view",
    [lambda x: x.transpose(1, 2), lambda x: x.permute(1, 2, 0), lambda x: x[:, ::2], lambda x: x[:1].expand(4, -1, -1)],
    ids=["classes last", "permuted", "sliced", "expanded"],
)
def test_tensors_that_are_not_contiguous(client, name, view, reduction):
    logits = view(leaf(4, 6, 5))
    target = torch.randint(3, (logits.shape[2], logits.shape[0])).T
    check_parity(client, name, logits, target, reduction=reduction)


@FLOATS
def test_log_softmax(client, dtype):
    for shape, dim in ((4, 5), -1), ((2, 3, 4), 1), ((), 0):
        check_parity(client, "log_softmax", leaf(*shape, dtype=dtype), dim)


def test_log_softmax_takes_a_type_and_guesses_an_axis_as_pytorch_does(client):
    results, logits = [], leaf(2, 3, 4, dtype=torch.float16)
    for function in both("log_softmax", client):
        with pytest.warns(UserWarning, match="Implicit dimension"):
            results.append(function(logits, dtype=torch.float64))
    assert_close(*results)


@FLOATS
@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"scale_grad_by_freq": True}, {"sparse": True}], ids=str)
def test_embedding(client, options, dtype):
    check_parity(client, "embedding", torch.randint(6, (4, 5)).T, leaf(6, 3, dtype=dtype), **options)


@FLOATS
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(client, mode, dtype):
    indices, table, offsets = torch.randint(6, (9,)), leaf(6, 3, dtype=dtype), torch.tensor([0, 4, 4, 9])
    weights = leaf(9, dtype=dtype) if mode == "sum" else None
    check_parity(client, "embedding_bag", indices.view(3, 3), table, mode=mode, sparse=mode != "max", padding_idx=1)
    options = {"mode": mode, "per_sample_weights": weights, "include_last_offset": True}
    check_parity(client, "embedding_bag", indices, table, offsets, **options)


def test_embedding_bag_takes_jagged_bags(client):
    bags = torch.nested.nested_tensor([torch.tensor([0, 2, 2]), torch.tensor([1])], layout=torch.jagged)
    check_parity(client, "embedding_bag", bags, leaf(3, 4))


@pytest.mark.parametrize(
    ("name", "options"), [("embedding", {}), *[("embedding_bag", {"mode": m}) for m in ("sum", "max")]]
)
def test_max_norm_rescales_the_callers_table_at_each_lookup(client, name, options):
    start, results = 3 * torch.randn(6, 4), []
    for function in both(name, client):
        table = start.clone().requires_grad_()
        outputs = [
            function(torch.tensor([rows]), table, max_norm=1.5, norm_type=1, **options) for rows in ([0, 2], [2, 3])
        ]
        (outputs[0] * outputs[1]).sum().backward()
        results.append([*outputs, table, table.grad])
    assert_close(*results)
    assert (results[0][2] != start).any(1).tolist() == [True, False, True, True, False, False]


@pytest.mark.parametrize(("index", "max_norm", "words"), [(-1, 1, r"input\[1\] is -1"), (1, -1, "max_norm is -1")])
def test_a_refused_lookup_leaves_the_table_alone(client, index, max_norm, words):
    table = torch.full((3, 2), 9.0)
    with pytest.raises(InvalidArgument, match=words):
        remote.embedding(torch.tensor([0, index]), table, max_norm=max_norm, client=client)
    assert (table == 9).all()


@pytest.mark.parametrize("classes", [-1, 9])
def test_one_hot(client, classes):
    labels = torch.randint(5, (3, 4))
    assert_close(*[function(labels, num_classes=classes) for function in both("one_hot", client)])


@LOSSES
def test_bad_input_is_refused_in_the_callers_terms(client, name):
    (logits, target), (function, _) = labelled(), both(name, client)
    with pytest.raises(InvalidArgument, match=r"target has shape \(2, 5\), but input \(2, 5, 3\)"):
        function(leaf(2, 3, 5).transpose(1, 2), torch.zeros(2, 5, dtype=torch.int64))
    with pytest.raises(InvalidArgument, match="reduction is 'avg'"):
        function(logits, target, reduction="avg")
    with pytest.raises(InvalidArgument, match="sample_weight requires a gradient, but gets none"):
        function(logits, target, sample_weight=leaf(6))
    with pytest.raises(InvalidArgument, match="outputs names further outputs"):
        function(logits, target, outputs="output")
    with pytest.raises(InvalidArgument, match="'target' must be a tensor of numbers; got None"):
        function(logits, None)
    with pytest.raises(DeadlineExceeded):
        function(logits, target, timeout=0)


@pytest.mark.parametrize(("name", "extras"), [("NLLLoss", {}), ("CrossEntropyLoss", {"label_smoothing": 0.1})])
def test_modules_are_pytorchs_but_for_where_they_compute(client, calls, name, extras):
    options, (logits, target) = {"weight": torch.rand(5), "reduction": "sum", **extras}, labelled(dtype=torch.float64)
    ours, theirs = (
        getattr(remote, name)(client=client, axis=0, **options).double(),
        getattr(torch.nn, name)(**options).double(),
    )
    assert isinstance(ours, type(theirs))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(ours(logits.T, target, sample_weight=[2] * 6), 2 * theirs(logits, target))

    twin, restored = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    assert (twin.client, restored.client) == (client, None)
    assert twin.weight is not ours.weight
    restored.client = client
    assert twin(logits.T, target) == restored(logits.T, target)
    assert calls() == 3


def test_changing_one_import_moves_a_script(unix_server, calls):
    script = """
        import torch
        import lossd.client.torch as F

        logits = torch.zeros(1, 2, requires_grad=True)
        F.cross_entropy(F.gelu(logits), torch.tensor([0])).backward()
        print(logits.grad.tolist(), F.default_client() is F.default_client(), hasattr(F, "gleu"))
    """
    assert run_python(script, env={"LOSSD_ADDRESS": unix_server.address}) == "[[-0.25, 0.25]] True False\n"
    assert calls() == 1
