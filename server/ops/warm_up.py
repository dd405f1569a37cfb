"""The commonest calls in small, for a back end that compiles its array functions when it first meets them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lossd.protos.tensors import BFLOAT16, Array, Spec
from lossd.server.kernels import Backend

from . import OPS
from .core.attributes import check_attributes
from .core.declaration import OUTPUT, gradient_of
from .core.stages import sizes

_LOSS = OUTPUT, gradient_of("input")


def _calls(dtype: np.dtype[Any]) -> Iterator[tuple[str, tuple[str, ...], dict[str, Array], dict[str, Any]]]:
    """Each op with its results, inputs and attributes. No axis is 1, for which other kernels would be compiled."""
    labels, logits = np.arange(4), np.ones((4, 16), dtype)
    head = {"input": np.ones((4, 8), dtype), "linear_weight": np.ones((16, 8), dtype)}
    yield "nll_loss", _LOSS, {"input": logits, "target": labels}, {}
    yield "linear_cross_entropy", (*_LOSS, gradient_of("linear_weight")), head | {"target": labels}, {}
    for negatives in labels, np.tile(labels, (4, 1)):
        yield "sampled_cross_entropy", _LOSS, head | {"target": labels, "negatives": negatives}, {}
    yield "linear_top_k", (OUTPUT, "indices"), head, {"k": 2}


@np.errstate(all="ignore")
def warm_up(backend: Backend) -> None:
    for name, wanted, inputs, given in *_calls(np.dtype(np.float32)), *_calls(BFLOAT16):
        op, specs = OPS[name], {name: Spec(array.shape, array.dtype) for name, array in inputs.items()}
        attributes = check_attributes(op.attributes, given, [])
        known = {**op.shapes(specs, attributes, []), **{gradient_of(name): spec for name, spec in specs.items()}}
        results = {name: np.empty(sizes(known[name]), known[name].dtype) for name in wanted}
        for stage in op.prepare(specs, attributes, wanted, backend).stages(inputs, results):
            for index in range(stage.slices):
                backend.run([launch := stage.launch(index)])
                if stage.collect:
                    stage.collect(index, launch)
