"""`connect("inprocess")`. The tests in tests/ops run through it too."""

import gc
import itertools
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.problems import LARGE, SMALL, assert_identical, assert_solves, assert_works, problem
from support.servers import eventually, run_python
from support.tables import add_ones, new_table, steps_in, train
from support.training import OPTIMIZERS, Model

from lossd.client import Cancelled, Conflict, DeadlineExceeded, LossdError, Normal, TooLarge, Unavailable, connect
from lossd.server.kernels.cpu import CpuBackend


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("LOSSD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LOSSD_DEVICE", "cpu")
    monkeypatch.setenv("LOSSD_MEMORY_LIMIT", "256MiB")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def client():
    with connect(" InProcess", timeout=60) as client:
        yield client


def engine_threads():
    return [
        thread for thread in threading.enumerate() if thread.name in ("lossd-engine", "lossd-compute", "lossd-helper")
    ]


@pytest.mark.parametrize("shape", [SMALL, LARGE, (3000, 1000)])
def test_results_are_a_servers_and_the_inputs_stay_as_they_were(client, tcp_server, shape):
    logits, target = problem(*shape)
    with connect(tcp_server.address) as remote:
        expected = remote.cross_entropy(logits, target, outputs="argmax")
    for layout in logits, np.asfortranarray(logits), logits.astype(">f4"):
        assert_identical(client.cross_entropy(layout, target, outputs="argmax"), expected)
        np.testing.assert_array_equal(layout, problem(*shape)[0])


def test_it_reads_an_input_where_it_lies(client):
    logits, target = problem(3000, 1000)
    tracemalloc.start()
    client.forward("cross_entropy", input=logits, target=target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 10


def test_small_calls_run_on_the_callers_thread_and_large_ones_on_the_engines(client):
    def watch(frame, event, argument):
        if event == "call" and frame.f_code is CpuBackend.run.__code__:
            launches.append(frame)

    def runs_here(call, *arguments, **options):
        launches.clear()
        sys.setprofile(watch)
        try:
            call(*arguments, **options)
        finally:
            sys.setprofile(None)
        return len(launches)

    launches, table = [], new_table(client)
    assert runs_here(client.cross_entropy, *problem(*SMALL)) == 1
    assert runs_here(client.forward, "embedding", input=[0], weight=table) == 1
    assert runs_here(client.linear_cross_entropy, [[1.0, 2.0]], table, [0]) == 1
    assert runs_here(add_ones, client, table) == 2  # of which the first makes room for the gradient
    assert runs_here(client.step, table, "sgd") == runs_here(add_ones, client, table) == 1
    assert runs_here(client.cross_entropy, *problem(3000, 1000)) == 0


def test_a_failure_in_a_stage_that_the_caller_works_on_ends_that_call_alone(client, monkeypatch):
    def failing(backend, launches):
        if next(turns) == 2:
            raise RuntimeError("a planted fault")
        run(backend, launches)

    table, ids = client.put("t", np.ones((10, 64), "float32")), [np.zeros((4096, 20), int)]
    run, turns = CpuBackend.run, itertools.count()
    monkeypatch.setattr(CpuBackend, "run", failing)
    with pytest.raises(LossdError, match="RuntimeError"):
        client.embedding_bags(ids, [table])
    assert (client.embedding_bags(ids, [table]) == 20).all()


MISTAKES = {
    "a label": lambda client: client.cross_entropy([[0.0, 1.0]], [2]),
    "an op": lambda client: client.forward("softmax", input=[1.0]),
    "a shape": lambda client: client.infer_shape("log_softmax", input=[1.0], axis=3),
    "a name": lambda client: client.get("absent"),
    "a name in use": lambda client: [client.put("t", [1.0]) for _ in range(2)],
    "an optimizer": lambda client: client.step(new_table(client), "lion"),
    "a round": lambda client: [client.skip(each) for each in (new_table(client), client.attach("table"))],
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors_are_a_servers(tcp_server, mistake):
    errors = []
    for address in "inprocess", tcp_server.address:
        with connect(address, run=f"in process: {mistake}") as client, pytest.raises(LossdError) as caught:
            MISTAKES[mistake](client)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_training_equals_pytorchs_through_a_checkpoint(client, tmp_path):
    ours, theirs = Model(*OPTIMIZERS["adamw"], client), Model(*OPTIMIZERS["adamw"])
    torch.testing.assert_close(ours.train(range(5)), theirs.train(range(5)))
    client.save("five")
    with connect("inprocess") as rival, pytest.raises(Conflict, match="another server is training"):
        rival.load("five")
    client.close()
    with connect("inprocess", state_dir=tmp_path / "lossd-checkpoints") as other:
        torch.testing.assert_close(torch.from_numpy(other.get(other.load("five")["table"])), theirs.values()["table"])


def test_ranks_on_threads_meet_and_a_missing_one_is_named(client):
    ranks = [new_table(client, world_size=2), client.attach("table", rank=1, world_size=2)]
    with pytest.raises(DeadlineExceeded, match="rank 1 did not come"):
        client.skip(ranks[0], timeout=1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda table: train(client, table, 20), ranks))
    assert steps_in(client, "table") == 20


def test_transfers_report_progress_and_end_with_its_error(client, rng):
    array, seen = rng.standard_normal((1000, 700)).T, []
    client.put("t", array, progress=lambda *both: seen.append(both))
    np.testing.assert_array_equal(client.get("t", progress=lambda *both: seen.append(both)), array)
    assert seen.count((array.nbytes, array.nbytes)) == 2 < len(seen)
    for call in lambda **options: client.put("u", array, **options), lambda **options: client.get("t", **options):
        with pytest.raises(ZeroDivisionError):
            call(progress=lambda *both: 1 / 0)
    assert list(client.list_parameters()) == ["t"]


def test_futures_copy_their_inputs_wait_for_memory_and_may_call_back(client):
    logits, target = problem(4000, 4000)
    futures, calls_back = [client.futures.cross_entropy(logits, target) for _ in range(4)], []
    futures[0].add_done_callback(lambda _: calls_back.append(client.futures.cross_entropy(*problem(*SMALL))))
    logits[...] = 0
    assert {float(future.result().loss) for future in futures} == {
        float(client.cross_entropy(*problem(4000, 4000)).loss)
    }
    eventually(lambda: calls_back)
    assert_solves(calls_back[0].result(), *problem(*SMALL))
    with pytest.raises(TooLarge, match="256 MiB"):
        client.forward("one_hot", input=[0] * 1000, num_classes=10**6)


def test_deadlines_cancellation_and_closing_end_a_call(client):
    head, hidden = client.put("head", Normal((200_000, 128))), np.ones((20_000, 128), "float32")
    long_call = hidden, head, np.zeros(len(hidden), int)
    with pytest.raises(DeadlineExceeded):
        client.linear_cross_entropy(*long_call, timeout=0.05)
    assert client.futures.linear_cross_entropy(*long_call).cancel()
    assert_works(client, LARGE)
    future, held = client.futures.linear_cross_entropy(*long_call), client.cross_entropy(*problem(*LARGE))
    client.close()
    assert isinstance(future.exception(), Cancelled)
    with pytest.raises(Cancelled):
        client.list_parameters()
    assert_solves(held, *problem(*LARGE))


def test_threads_share_it(client):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_works(client, [SMALL, LARGE][seed % 2], seed), range(100)))


def test_its_threads_end_with_a_client_that_is_closed_or_dropped():
    before = engine_threads()
    with connect("inprocess") as client:
        assert client.is_serving()
        assert engine_threads() != before
    assert engine_threads() == before
    assert_works(connect("inprocess"), LARGE)
    gc.collect()
    eventually(lambda: engine_threads() == before)


def test_it_takes_its_settings_from_the_variables(monkeypatch, tmp_path):
    save_file({"head": np.ones(3)}, tmp_path / "model.safetensors")
    monkeypatch.setenv("LOSSD_LOAD", str(tmp_path))
    monkeypatch.setenv("LOSSD_ADDRESS", "inprocess")
    with connect() as client:
        assert (client.address, list(client.list_parameters())) == ("inprocess", ["head"])
    monkeypatch.setenv("LOSSD_THREADS", "many")
    with pytest.raises(Unavailable, match="LOSSD_THREADS: 'many' is not a number"):
        connect()


def test_it_leaves_the_process_as_it_found_it(tmp_path):
    script = """
        import logging, os, signal, warnings
        import numba, numpy as np, threadpoolctl
        import lossd.server.kernels.cpu.compiler  # whose libraries add filters of their own when they are imported
        from lossd.client import LossdError, connect

        def state():
            return {
                "threads": threadpoolctl.ThreadpoolController().select(filepath=libraries).info(),
                "filters": list(warnings.filters),
                "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
                "numba": {name: value for name, value in vars(numba.config).items() if name.isupper()},
                "others": (np.geterr(), dict(os.environ), logging.root.handlers[:], logging.root.level),
            }

        threadpoolctl.threadpool_limits(2, "blas")
        libraries = [each["filepath"] for each in threadpoolctl.threadpool_info()]
        before, client = state(), connect("inprocess")
        for rows in 1, 3000:
            out = client.linear_cross_entropy(np.full((rows, 64), np.inf), np.ones((2000, 64)), [0] * rows, z_loss=1)
            assert np.isnan(out.loss)  # and no warning, which would be an error here
        assert libraries and state() == before, [name for name, each in state().items() if each != before[name]]

        if not os.fork():
            try:
                client.list_parameters()
            except LossdError as error:
                print(error, connect("inprocess").cross_entropy([0.0], 0).loss, flush=True)
            os._exit(0)
        os.wait()
        client.put("t", [1.0], trainable=True)  # which claims a folder, until the process ends
    """
    assert run_python(script, env={"LOSSD_DEVICE": "cpu"}).endswith("Call connect again in the child. 0.0\n")
    assert list(tmp_path.iterdir()) == []


def test_a_program_can_save_as_it_exits(tmp_path):
    source = """
        import atexit, sys
        from lossd.client import connect

        client = connect("inprocess", state_dir=sys.argv[1])
        client.put("table", [1.0, 2.0])
        atexit.register(client.save, "last")
    """
    run_python(source, tmp_path)
    with connect("inprocess", state_dir=tmp_path) as client:
        assert client.get(client.load("last")["table"]).tolist() == [1, 2]


def test_it_outlasts_a_progress_callback_that_exits(client):
    with pytest.raises(SystemExit):
        client.put("table", np.ones(2**20), progress=lambda done, total: sys.exit())
    assert not client.list_parameters()


def test_closing_frees_its_parameters_even_where_malloc_keeps_what_is_freed():
    source = """
        import psutil
        from lossd.client import Normal, connect

        client = connect("inprocess")
        client.put("table", Normal(2**25))
        held = psutil.Process().memory_info().rss
        client.close()
        print(held - psutil.Process().memory_info().rss)
    """
    hoarding = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    assert int(run_python(source, env={"LOSSD_DEVICE": "cpu"} | hoarding)) > 2**26
