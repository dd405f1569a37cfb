"""Launches for a back end in the test's own process, and their check against PyTorch."""

from types import SimpleNamespace

import numpy as np
import torch

from lossd.protos.tensors import Spec
from lossd.server.kernels import Launch, Shared, SoftmaxOptions
from lossd.server.kernels.cuda import CudaBackend
from lossd.server.ops import OPS
from lossd.server.ops.core.attributes import check_attributes
from lossd.server.ops.core.declaration import gradient_of
from lossd.server.ops.loss.softmax import row_softmax

from . import references
from .oracle import arithmetic_type, assert_close


def cuda_backend(cupy, **settings):
    return CudaBackend(cupy, 0, **{"threads": 2, "most_pinned_bytes": 2**25} | settings)


def prepare(backend, op, wanted, arguments):
    """An op's program, with the inputs among `arguments` and arrays for the results that are `wanted`."""
    inputs = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    specs, problems = {name: Spec(array.shape, array.dtype) for name, array in inputs.items()}, []
    given = {name: value for name, value in arguments.items() if name not in inputs and value is not None}
    attributes = check_attributes(OPS[op].attributes, given, problems)
    known = {**OPS[op].shapes(specs, attributes, problems), **{gradient_of(name): specs[name] for name in specs}}
    assert not problems
    results = {name: np.full(known[name].shape, -99, known[name].dtype) for name in wanted}
    return OPS[op].prepare(specs, attributes, wanted, backend), inputs, results


def run_slice(backend, stage, index):
    backend.run([launch := stage.launch(index)])
    if stage.collect:
        stage.collect(index, launch)
    return launch


def run_stages(backend, stages):
    """Returns their launches."""
    with np.errstate(all="ignore"):
        return [run_slice(backend, stage, index) for stage in stages for index in range(stage.slices)]


def call(backend, primitive, *arguments, skew=0, over=None, **named):
    """Runs a primitive on device copies of the arrays among `named`, and returns all of those as it left them.

    Each copy starts `skew` elements past an aligned address. With `over`, `out` is the array of that name.
    """
    given = {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
    results = {name: np.empty(array.shape, array.dtype) for name, array in given.items()}

    def kernel(backend, options, **moved):
        arrays = {}
        for name, host in given.items():
            arrays[name] = backend.xp.empty(skew + host.size, host.dtype)[skew:].reshape(host.shape)
            arrays[name][...] = moved[name]
        getattr(backend, primitive)(*arguments, **named | arrays | ({"out": arrays[over]} if over else {}))
        for name in given:
            moved[f"{name} after"][...] = arrays[name]

    backend.run([Launch(kernel, None, given, {f"{name} after": each for name, each in results.items()}, {}, 1)])
    return SimpleNamespace(**results | ({"out": results[over]} if over else {}))


def poisoned(shape, dtype):
    return np.full(shape, np.nan, dtype)


def softmax_launch(rng, logits, *, kernel=row_softmax, weight=None, outputs=(), **options):
    """For (outer, classes, inner) logits. The second position, if there is one, is ignored."""
    (outer, classes, inner), real = logits.shape, arithmetic_type(logits.dtype)
    positions = outer, 1, inner
    labels = rng.integers(classes, size=positions)
    labels.flat[1:2] = -100
    reads = {"logits": logits, "labels": labels, "scale": rng.uniform(0.5, 2, positions).astype(real)}
    writes = {name: np.full(positions, -1, "int64" if name == "argmax" else real) for name in ("loss", *outputs)}
    writes["grad"] = np.full(logits.shape, np.nan, logits.dtype)
    shared = {} if weight is None else {"weight": Shared(weight.astype(real))}
    return Launch(kernel, SoftmaxOptions(**options), reads, writes, shared, outer * inner)


def check_softmax(backend, rng, logits, *, weight=None, **arguments):
    launch = softmax_launch(rng, logits, weight=weight, **arguments)
    backend.run([launch])
    options, real = launch.options, arithmetic_type(logits.dtype)
    leaf = torch.from_numpy(logits.astype("float64")).requires_grad_()
    expected = references.cross_entropy(
        leaf,
        torch.from_numpy(launch.reads["labels"][:, 0]),
        None if weight is None else torch.from_numpy(weight.astype(real).astype("float64")),
        reduction="none",
        label_smoothing=options.smoothing,
        z_loss=options.z_loss,
        softcap=options.softcap,
        logit_scale=options.logit_scale,
    )
    expected["output"].backward(torch.from_numpy(launch.reads["scale"][:, 0].astype("float64")))
    assert_close(launch.writes["grad"], leaf.grad, arithmetic=real)
    for name in launch.writes.keys() - {"grad"}:
        assert_close(launch.writes[name][:, 0], expected["output" if name == "loss" else name].detach(), at_least=1)


def assert_same_bits(first, second):
    for name, array in first.writes.items():
        assert array.tobytes() == second.writes[name].tobytes(), name
