"""Programs that can start on an input before all of it has arrived."""

import numpy as np
import pytest
from support.launches import prepare, run_slice, run_stages
from support.oracle import normal

from lossd.server.kernels.cpu import CpuBackend
from lossd.server.ops import OPS

# The op, the results, the shapes of its float inputs, and its other arguments.
CASES = {
    "loss": ("cross_entropy", ["output", "grad_input"], {"input": (37, 50)}, {"target": np.arange(37)}),
    "loss, cut on the inner axis": ("cross_entropy", ["grad_input"], {"input": (2, 3, 300), "target": (2, 3, 300)}, {}),
    "nll": ("nll_loss", ["output"], {"input": (37, 50)}, {"target": np.arange(37)}),
    "log_softmax": ("log_softmax", ["output"], {"input": (9, 7, 11)}, {"axis": 1}),
    "its gradient": ("log_softmax", ["grad_input"], {"input": (37, 50), "grad_output": (37, 50)}, {}),
    "pad": ("pad", ["output"], {"input": (37, 50)}, {"before": (0, 2)}),
    "pad's gradient": ("pad", ["grad_input"], {"input": (37, 50), "grad_output": (37, 54)}, {"before": (0, 2)}),
    "blocks": ("space_to_batch_nd", ["output"], {"input": (37, 50)}, {"block_shape": (2,)}),
    "blocks' gradient": (
        "batch_to_space_nd",
        ["grad_input"],
        {"input": (74, 25), "grad_output": (37, 50)},
        {"block_shape": (2,)},
    ),
}


@pytest.fixture
def backend():
    backend = CpuBackend(workers=2)
    backend.slice_bytes = 2048
    return backend


@pytest.mark.parametrize("case", CASES)
def test_a_slice_touches_only_the_bytes_that_have_arrived(backend, rng, case):
    op, wanted, shapes, others = CASES[case]
    arguments = {name: normal(rng, shape) for name, shape in shapes.items()} | others
    program, inputs, expected = prepare(backend, op, wanted, arguments)
    run_stages(backend, program.stages(inputs, expected))

    whole, arriving = inputs[program.streams], np.full_like(inputs[program.streams], np.nan)
    results = prepare(backend, op, wanted, arguments)[2]
    results |= {name: arriving for name in wanted if OPS[op].in_place.get(name) == program.streams}
    stages, arrived = program.stages(inputs | {program.streams: arriving}, results), 0
    first = next(stages)
    assert first.slices > 2
    assert first.prefix_bytes(0) < whole.nbytes == first.prefix_bytes(first.slices - 1)
    for index in range(first.slices):
        start, arrived = arrived, first.prefix_bytes(index) // whole.itemsize
        assert start <= arrived
        arriving.flat[start:arrived] = whole.flat[start:arrived]
        run_slice(backend, first, index)
        assert np.isnan(arriving.flat[arrived:]).all()
    run_stages(backend, stages)
    for name in wanted:
        np.testing.assert_array_equal(results[name], expected[name])


def test_an_upstream_gradient_that_is_converted_first_does_not_stream(backend):
    arguments = {"input": np.ones((3, 2)), "grad_output": np.ones((3, 4), int), "before": (0, 1)}
    assert prepare(backend, "pad", ["grad_input"], arguments)[0].streams is None
