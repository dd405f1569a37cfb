"""How launches reach the device, and what a failure there does."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.launches import assert_same_bits, cuda_backend, softmax_launch
from support.oracle import normal

from lossd.protos.errors import TooLarge
from lossd.server.kernels import Launch, Shared
from lossd.server.kernels.cuda.launching import Kernels
from lossd.server.scheduling.batches import run_batch
from lossd.server.scheduling.task import Stage


def assign(backend, options, *, source, target):
    target[...] = source


def assignment(source, target):
    return Launch(assign, None, {"source": source}, {"target": target}, {}, 1)


def as_batch(launches):
    return [(Stage(1, 0, lambda _, each=each: each), 0) for each in launches]


def test_a_batch_of_many_requests_is_one_launch(backend, rng, monkeypatch):
    launched, launch = [], Kernels.launch_teams
    monkeypatch.setattr(Kernels, "launch_teams", lambda *args, **kwargs: launched.append(launch(*args, **kwargs)))
    launches = [softmax_launch(rng, normal(rng, (rows, 100, 1))) for rows in range(1, 41)]
    assert run_batch(backend, as_batch(launches)) == (820, {})
    assert len(launched) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5000,), (90, 7, 3), (2, 3, 1500)])
def test_arrays_of_any_size_and_strides_pass_through_a_small_pinned_buffer(cupy, rng, shape, dtype):
    backend = cuda_backend(cupy, most_pinned_bytes=2048)
    source = normal(rng, shape[::-1], dtype, scale=50).T
    around = np.zeros((*shape, 2), dtype)
    backend.run([assignment(source, around[..., 0])])
    assert_array_equal(around, np.stack([source, np.zeros_like(source)], -1))


def test_joined_arrays_that_overflow_the_buffer_return_to_their_own_launch(cupy, rng):
    sources = [normal(rng, (rows, 30)) for rows in (1, 20, 0, 8, 8, 3)]
    launches = [assignment(each, np.zeros_like(each)) for each in sources]
    cuda_backend(cupy, most_pinned_bytes=2048).run(launches)
    for launch, source in zip(launches, sources, strict=True):
        assert_array_equal(launch.writes["target"], source)


def test_a_result_may_lie_over_its_input_on_the_host(backend, rng):
    apart = softmax_launch(rng, normal(rng, (9, 101, 1)))
    over = copy.deepcopy(apart)
    over.writes["grad"] = over.reads["logits"]
    backend.run([apart])
    backend.run([over])
    assert_same_bits(over, apart)


def test_arrays_on_the_device_are_used_as_they_are(backend):
    resident, values, fetched = backend.xp.empty(5, "float32"), np.arange(5, dtype="float32"), np.zeros(5, "float32")
    backend.run([assignment(values, resident)])
    backend.run([Launch(assign, None, {}, {"target": fetched}, {"source": Shared(resident)}, 1)])
    assert_array_equal(fetched, values)


def test_workers_run_at_once_on_one_copy_of_a_shared_array(backend, rng):
    meeting, addresses = threading.Barrier(backend.workers, timeout=30), set()

    def meet(backend, options, *, source, target):
        meeting.wait()
        addresses.add(source.data.ptr)
        target[...] = source

    table = normal(rng, 1000)
    shared = {"source": Shared(table)}
    launches = [Launch(meet, None, {}, {"target": np.zeros_like(table)}, shared, 1) for _ in range(backend.workers)]
    with ThreadPoolExecutor(backend.workers) as pool:
        list(pool.map(lambda launch: backend.run([launch]), launches))
    assert len(addresses) == 1
    for launch in launches:
        assert_array_equal(launch.writes["target"], table)


def test_a_library_that_runs_out_of_memory_is_too_large(backend):
    def sort(backend, options):
        raise MemoryError("std::bad_alloc")  # as Thrust does

    _, failures = run_batch(backend, as_batch([Launch(sort, None, {}, {}, {}, 0)]))
    assert isinstance(failures[0], TooLarge)
    assert "the GPU is out of memory" in str(failures[0])


def test_a_request_that_runs_out_of_memory_fails_alone(cupy, rng):
    backend = cuda_backend(cupy, memory_limit=2**20)
    launches = [softmax_launch(rng, normal(rng, (rows, 1000, 1))) for rows in (3, 200, 5)]
    alone = copy.deepcopy(launches)
    _, failures = run_batch(backend, as_batch(launches))
    assert list(failures) == [1]
    assert isinstance(failures[1], TooLarge)
    assert "the GPU is out of memory" in str(failures[1])
    for place in 0, 2:
        backend.run([alone[place]])
        assert_same_bits(launches[place], alone[place])
