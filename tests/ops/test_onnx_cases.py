"""ONNX's own test cases for its two loss operators."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

OPS = {"NegativeLogLikelihoodLoss": "nll_loss", "SoftmaxCrossEntropyLoss": "cross_entropy"}

# Importing a module records its cases. `node.collect_testcases` would build those of every operator.
for module in "negativeloglikelihoodloss", "softmax_cross_entropy_loss":
    importlib.import_module(f"{node.__name__}.{module}")
CASES = {
    case.name: case for case in node._NodeTestCases if [each.op_type in OPS for each in case.model.graph.node] == [True]
}


def test_both_operators_have_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == set(OPS)


@pytest.mark.parametrize("name", CASES)
def test_node_case(client, name):
    case = CASES[name]
    (operator,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in operator.attribute}
    attributes["reduction"] = attributes["reduction"].decode()
    out = client.forward(
        OPS[operator.op_type],
        **dict(zip(["input", "target", "weight"][: len(inputs)], inputs, strict=True)),
        **attributes,
    )
    results = [out.output, client.forward("log_softmax", input=inputs[0], axis=1).output]
    for result, expected in zip(results[: len(outputs)], outputs, strict=True):
        rounded = result.astype(expected.dtype)  # lossd gives the loss of 16-bit logits as float32
        np.testing.assert_allclose(rounded, expected, rtol=case.rtol, atol=case.atol, strict=True)
