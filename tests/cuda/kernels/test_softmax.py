"""The row kernel in each of its layouts."""

import copy

import numpy as np
import pytest
from support.launches import assert_same_bits, check_softmax, softmax_launch
from support.oracle import FLOATS, normal

LAYOUTS = {
    "a thread a row": (131, 3, 1),
    "part of a warp, no packs": (37, 13, 1),
    "part of a warp, packs": (21, 67, 1),
    "a warp a row": (9, 1001, 1),
    "a block a row, all of it in shared memory": (9, 5001, 1),
    "a block a row, some of it left to L2": (3, 57_345, 1),
    "classes in the middle, within a warp": (5, 20, 3),
    "classes in the middle, across warps": (3, 300, 3),
    "classes in the middle, a warp of positions": (2, 70, 45),
}
EVERY_OPTION = {"smoothing": 0.1, "z_loss": 0.01, "logit_scale": 0.7, "outputs": ("lse", "entropy", "argmax")}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(backend, rng, layout, dtype):
    logits = normal(rng, LAYOUTS[layout], dtype)
    check_softmax(backend, rng, logits)
    check_softmax(backend, rng, logits, softcap=8.0, **EVERY_OPTION)
    check_softmax(backend, rng, logits, weight=rng.uniform(0.1, 2, logits.shape[1]), **EVERY_OPTION)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_widest_block(backend, rng, dtype):
    check_softmax(backend, rng, normal(rng, (3, 128_256, 1), dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_result_does_not_depend_on_its_batch(backend, rng, layout, dtype):
    """Rows of an odd length start at every alignment once they are joined."""
    shape = 1, *LAYOUTS[layout][1:]
    joined = [softmax_launch(rng, normal(rng, shape, dtype), **EVERY_OPTION) for _ in range(8)]
    alone = copy.deepcopy(joined)
    backend.run(joined)
    for each, other in zip(alone, joined, strict=True):
        backend.run([each])
        assert_same_bits(each, other)


def in_place(backend, options, *, logits, grad, **arrays):
    backend.row_softmax(options, logits=logits, grad=logits, **arrays)
    grad[...] = logits


def spaced(start, step):
    """Runs the kernel on logits that lie apart in a wider array."""

    def kernel(backend, options, *, logits, **arrays):
        outer, classes, inner = logits.shape
        view = backend.xp.empty((outer, start + step * classes, inner), logits.dtype)[:, start::step]
        view[...] = logits
        backend.row_softmax(options, logits=view, **arrays)

    return kernel


def through_float32(backend, options, *, grad, **arrays):
    wider = backend.xp.empty(grad.shape, "float32")
    backend.row_softmax(options, grad=wider, **arrays)
    grad[...] = wider.astype(grad.dtype)


KERNELS = {"in place": in_place, "skewed": spaced(3, 1), "strided": spaced(0, 2), "another format": through_float32}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_device_arrays_may_lie_anywhere(backend, rng, layout, kernel):
    check_softmax(backend, rng, normal(rng, LAYOUTS[layout], "bfloat16"), kernel=KERNELS[kernel])


@pytest.mark.parametrize("shape", [(1, 200_000, 1), (1, 20_000, 32)], ids=["packs", "single logits"])
def test_logits_that_raise_the_max_at_every_step(backend, rng, shape):
    ramp = np.linspace(-1, 1, shape[1], dtype="float32")[None, :, None]
    check_softmax(backend, rng, np.broadcast_to(ramp, shape))


@pytest.mark.parametrize("classes", [13, 5001])
def test_scaling_large_logits_leaves_their_max_at_zero(backend, rng, classes):
    launch = softmax_launch(rng, np.full((1, classes, 1), 1e8 + 8, "float32"), logit_scale=0.7)
    backend.run([launch])
    assert launch.writes["loss"].item() == pytest.approx(np.log(classes))
    assert np.median(launch.writes["grad"]) == pytest.approx(0.7 * launch.reads["scale"].item() / classes)
