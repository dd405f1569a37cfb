"""Every op's backward against finite differences of its forward, in float64."""

import re

import pytest
import torch
from support.cases import CASES

import lossd.client.torch as remote


def gradcheck(function, shapes):
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes.values()]
    assert torch.autograd.gradcheck(lambda *tensors: function(**dict(zip(shapes, tensors, strict=True))), leaves)


def test_every_gradient_of_every_op_has_a_case(client):
    ops = client.list_ops().items()
    declared = {(name, each.name) for name, op in ops for each in op.inputs if each.differentiable}
    assert declared == {(op, re.sub(r"_\d+$", "", name)) for op, shapes, _ in CASES for name in shapes}


@pytest.mark.parametrize(("op", "shapes", "others"), CASES, ids=[op for op, *_ in CASES])
def test_through_the_generic_call(client, op, shapes, others):
    gradcheck(lambda **leaves: remote.call(op, client=client, **leaves, **others), shapes)


NAMED = [case for case in CASES if case[0] in remote.__all__ and case[0] != "embedding_bags"]  # which packs its own


@pytest.mark.parametrize(("op", "shapes", "others"), NAMED, ids=[op for op, *_ in NAMED])
def test_through_the_ops_own_function(client, op, shapes, others):
    others = {"dim": others["axis"]} if op == "log_softmax" else others
    gradcheck(lambda **leaves: getattr(remote, op)(client=client, **leaves, **others), shapes)
