"""One module holds all that the adapter uses of PyTorch's private names."""

import ast
import re
from pathlib import Path

import pytest
import torch

import lossd.client.torch as remote

FOLDER = Path(remote.__file__).parent
INHERITED = {*dir(torch.Tensor), *dir(torch.nn.NLLLoss()), *dir(torch.optim.SGD([torch.empty(0)]))}
# PyTorch looks for these on its user's objects.
PROTOCOLS = {"__torch_function__", "_opt_called", "_step_supports_amp_scaling"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name.endswith("_"):  # a bare ATen operator
                yield name
            case ast.Attribute(value=owner, attr=name) if is_private(name) and ast.unparse(owner) != "self":
                yield name
            case ast.Attribute(attr=name) | ast.Name(id=name) | ast.Constant(value=str(name)):
                if name in PROTOCOLS or (is_private(name) and name in INHERITED):
                    yield name
            case ast.Import() | ast.ImportFrom() if re.match(r"\w+ torch\b.*\b(?<!as )_", line := ast.unparse(node)):
                yield line


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "torch.embedding_renorm_(table)",
        "grad._version",
        "getattr(grad, '_version')",
        "self._optimizer_state_dict_pre_hooks",
        "_step_supports_amp_scaling = True",
        "import torch._dynamo",
        "from torch.nn import _reduction",
    ],
)
def test_private_names_are_recognised(source):
    assert list(private_uses(source))


def test_only_one_module_uses_them():
    uses = {path.name: list(private_uses(path.read_text())) for path in FOLDER.rglob("*.py")}
    assert uses.pop("_internals.py")
    assert {name: found for name, found in uses.items() if found} == {}
