import gc
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from support.gates import on_unix
from support.problems import LARGE, SMALL, assert_identical, assert_solves, assert_works, problem
from support.servers import eventually, running_python

from lossd.client import DeadlineExceeded, InvalidArgument

pytestmark = on_unix


def mapped_regions(pid="self"):
    return "\n".join(line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:lossd" in line)


def is_shared(array):
    bounds = re.findall(r"^(\w+)-(\w+)", mapped_regions(), re.MULTILINE)
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in bounds)


def regions(server):
    return server.metric("lossd_shared_regions")


def test_large_results_lie_in_shared_memory_and_small_ones_do_not(gated_client):
    assert not is_shared(gated_client.cross_entropy(*problem(*SMALL)).grad)
    out = gated_client.cross_entropy(*problem(40_000, 2), reduction="none", outputs="argmax")
    assert [name for name, array in out.items() if not is_shared(array)] == ["total_weight"]
    np.testing.assert_array_equal(out.argmax, problem(40_000, 2)[0].argmax(axis=1))


def test_small_inputs_may_have_a_large_result(gated_client):
    logits = np.tile(np.float16([0, 1]), (20_000, 1))
    out = gated_client.cross_entropy(logits, np.zeros(20_000, np.int8), outputs="argmax")
    assert is_shared(out.argmax)
    assert (out.argmax == 1).all()


def test_a_loop_uses_one_region_again_and_again(gated, gated_client):
    eventually(lambda: regions(gated) == 0)
    for seed in range(30):
        assert_works(gated_client, LARGE, seed)
    assert 1 <= regions(gated) <= 3  # the reader may still hold one call's result as the next starts


def test_a_view_keeps_its_result_unchanged_through_later_calls_and_close(gated, gated_client):
    view = gated_client.cross_entropy(*problem(*LARGE)).grad[5:, ::2].T
    expected = view.copy()
    for seed in range(1, 5):
        assert_works(gated_client, LARGE, seed)
    gated_client.close()
    eventually(lambda: regions(gated) == 0)
    assert is_shared(view)
    np.testing.assert_array_equal(view, expected)


def test_a_closed_client_unmaps_a_region_as_soon_as_its_result_goes(gated_client):
    out = gated_client.cross_entropy(*problem(*LARGE))
    assert_works(gated_client, LARGE)  # after which the reader's thread is done with the first
    gated_client.close()
    start = f"{out.grad.ctypes.data:x}-"
    assert start in mapped_regions()
    del out
    assert start not in mapped_regions()


def test_a_result_can_be_the_next_calls_input_and_stays_as_it_is(gated_client):
    logits, target = problem(*LARGE)
    first = gated_client.forward("log_softmax", input=logits).output
    expected = first.copy()
    assert_solves(gated_client.cross_entropy(first, target), logits, target)
    np.testing.assert_array_equal(first, expected)


def test_the_stream_takes_over_when_a_client_holds_all_the_regions_that_it_may(gated_client):
    logits, target = problem(40_000, 2)
    held = [gated_client.cross_entropy(logits, target, reduction="none") for _ in range(40)]
    assert (is_shared(held[0].grad), is_shared(held[-1].grad)) == (True, False)
    for out in held:
        assert_identical(out, held[0])


def test_a_region_is_not_used_again_while_the_server_may_still_write_to_it(gated, gated_client):
    gated.shut()
    abandoned = gated_client.futures.cross_entropy(*problem(*LARGE))
    eventually(gated.batches)
    abandoned.cancel()
    del abandoned
    gc.collect()
    later = gated_client.futures.cross_entropy(*problem(*LARGE, seed=1))
    gated.open()
    assert_solves(later.result(), *problem(*LARGE, seed=1))


def test_a_call_without_time_left_does_not_cost_the_next_its_shared_memory(gated_client):
    with pytest.raises(DeadlineExceeded):
        gated_client.cross_entropy(*problem(*LARGE), timeout=0)
    assert is_shared(gated_client.cross_entropy(*problem(*LARGE)).grad)


def test_calls_survive_a_server_that_stalls_while_it_is_asked_for_a_region(gated, gated_client):
    logits, target = problem(40_000, 2)
    gated_client.cross_entropy(logits, target.astype(np.int8))  # leaves a region for the logits, and no other
    gated.process.send_signal(signal.SIGSTOP)
    try:
        future = gated_client.futures.cross_entropy(logits, target)
    finally:
        gated.process.send_signal(signal.SIGCONT)
    assert_solves(future.result(), logits, target)
    held = [gated_client.cross_entropy(*problem(*LARGE, seed)) for seed in range(3)]
    for seed, out in enumerate(held):
        assert is_shared(out.grad)
        assert_solves(out, *problem(*LARGE, seed))


def test_the_regions_of_a_killed_client_are_freed_even_if_its_child_lives(gated):
    script = """
        import os
        from support.problems import LARGE, problem
        from lossd.client import connect

        client = connect(sys.argv[1])
        held = [client.cross_entropy(*problem(*LARGE)) for _ in range(3)]
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with running_python(script, gated.address) as process:
        assert process.stdout.readline() == "forked\n"
        assert regions(gated) >= 3
        process.kill()
        eventually(lambda: regions(gated) == 0)
        eventually(lambda: not mapped_regions(gated.process.pid))


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda array: array.astype(">f4")])
def test_a_call_that_starts_during_its_copy_gives_what_the_first_did(gated_client, layout):
    rng = np.random.default_rng(0)
    logits, target = rng.standard_normal((701, 10007), np.float32), rng.integers(10007, size=701)
    expected = {name: each.copy() for name, each in gated_client.cross_entropy(layout(logits), target).items()}
    for _ in range(3):
        gated_client.cross_entropy(layout(-logits), target)  # which leaves other values in the region
        out = gated_client.cross_entropy(layout(logits), target)
        assert all((out[name] == expected[name]).all() for name in expected)
    with pytest.raises(InvalidArgument, match="target"):
        gated_client.cross_entropy(layout(logits), target + 10007)
