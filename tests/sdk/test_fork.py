"""Each script forks as a DataLoader does, in a process of its own so that pytest's is never forked."""

import textwrap

from support.gates import on_both_transports
from support.servers import run_python

START = """
import os, signal, threading
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from lossd.client import LossdError, connect

def fork(work):
    if child := os.fork():
        return child
    signal.alarm(30)
    work()
    sys.exit()  # which, unlike os._exit, frees what the child has inherited

def join(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"the child ended with {status}"

client = connect(*sys.argv[1:])
"""


def run(script, *arguments):
    run_python(START + textwrap.dedent(script), *arguments)


def test_a_child_may_use_close_drop_or_ignore_the_client_and_the_parent_goes_on(server):
    script = """
        import gc

        def use():
            assert_works(client)
            assert_works(client, LARGE)
            assert client.list_ops()

        def use_another():
            with connect(sys.argv[1]) as another:
                assert_works(another, LARGE)

        def drop():
            global client
            del client
            gc.collect()

        for work in use, use_another, lambda: client.close(), drop, lambda: None:
            use()
            join(fork(work))
        use()
    """
    run(script, server.address)


def test_every_child_that_is_forked_between_calls_works(tcp_server):
    script = """
        import random

        def work():
            assert_works(client)
            assert_works(client, shapes[1])
            os._exit(0)

        rng, shapes = random.Random(0), [SMALL, (40, 1000)]  # which use different connections
        for _ in range(40):
            for shape in rng.choices(shapes, k=3):
                assert_works(client, shape)
            join(fork(work))
    """
    run(script, tcp_server.address)


def test_forking_while_other_threads_call_harms_no_child_and_the_parent_goes_on(server):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def keep_calling(shape):
            while not done.is_set():
                assert_works(client, shape)
                client.list_ops()

        def work():
            try:
                assert_works(client)
                assert_works(client, LARGE)
            except LossdError as error:
                assert "fork" in str(error), error
            os._exit(0)

        done, pool = threading.Event(), ThreadPoolExecutor()
        callers = [pool.submit(keep_calling, shape) for shape in (SMALL, SMALL, LARGE)]
        try:
            for _ in range(30):
                assert_works(client)
                join(fork(work))
        finally:
            done.set()
        [caller.result() for caller in callers]
    """
    run(script, server.address)


def test_a_child_that_is_forked_while_a_connection_opens_works(tcp_server):
    script = """
        def work():
            assert_solves(future.result(), *problem(*SMALL))
            assert_works(client)
            os._exit(0)

        for _ in range(20):
            with connect(sys.argv[1]) as client:
                future = client.futures.cross_entropy(*problem(*SMALL))
                join(fork(work))
    """
    run(script, tcp_server.address)


def test_a_result_that_a_child_holds_is_not_overwritten_by_its_parents_calls(unix_server):
    script = """
        def check_later():
            os.read(waiting, 1)
            assert_solves(out, *problem(*LARGE))

        out = client.cross_entropy(*problem(*LARGE))
        waiting, wake = os.pipe()
        child = fork(check_later)
        del out
        for seed in range(1, 5):
            assert_works(client, LARGE, seed)
        os.write(wake, b"!")
        join(child)
    """
    run(script, unix_server.address)


@on_both_transports
def test_a_child_that_is_forked_during_a_long_call_gets_clear_errors(gated):
    script = """
        def wait():
            for method in future.result, future.exception, client.list_ops, lambda: connect(sys.argv[1]):
                try:
                    method()
                except LossdError as error:
                    assert "fork" in str(error)
                else:
                    raise AssertionError
            future.cancel()

        future = client.futures.cross_entropy(*problem(*LARGE))
        join(fork(wait))
        assert not future.done()
    """
    with gated.busy():
        run(script, gated.address)


def test_a_childs_end_leaves_the_private_server_running():
    script = """
        def use_and_close():
            assert_works(client, LARGE)
            client.close()

        assert_works(client)
        join(fork(use_and_close))
        join(fork(lambda: None))
        assert_works(client, LARGE)
    """
    run(script)


def test_after_a_fork_each_process_has_its_own_result(unix_server):
    script = """
        def write_then_check():
            out.grad[0] = view[0] = 1
            os.write(to_parent, b"!")
            os.read(from_parent, 1)
            expected[0] = expected[100] = 1
            assert (out.grad == expected).all()

        out = client.cross_entropy(*problem(*LARGE))
        view = out.grad[100:]
        for value in 2, 3:  # the second fork must keep what was written since the first
            out.grad[200 + value] = value
            expected = out.grad.copy()
            (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
            child = fork(write_then_check)
            os.read(from_child, 1)
            assert (out.grad == expected).all()
            out.grad[value] = value
            os.write(to_child, b"!")
            join(child)
        del out, view
        for seed in range(3):
            assert_works(client, LARGE, seed)
    """
    run(script, unix_server.address)


def test_a_result_that_arrives_while_a_fork_waits_for_it_is_not_shared(unix_server):
    script = """
        def overwrite():
            future.result().grad[:] = 1
            os._exit(0)

        logits, target = problem(2000, 1000)
        for _ in range(5):
            future = client.futures.cross_entropy(logits, target)
            join(fork(overwrite))
            assert_solves(future.result(), logits, target)
    """
    run(script, unix_server.address)


def test_a_child_does_not_keep_its_parents_idle_regions_alive(unix_server):
    script = """
        import pathlib

        def regions():
            return pathlib.Path("/proc/self/maps").read_text().count("memfd:lossd")

        def check():
            assert regions() == 1

        held = client.cross_entropy(*problem(*LARGE))
        assert_works(client, (1000, 1000))
        assert regions() == 2
        join(fork(check))
    """
    run(script, unix_server.address)
