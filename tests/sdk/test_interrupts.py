"""Signal handlers that raise or call the client, in scripts of their own."""

import signal
import textwrap

from support.servers import run_python

START = """
import contextlib, faulthandler, os, random, signal
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
import numpy as np
from support.problems import LARGE, SMALL, assert_works, problem
from lossd.client import connect

faulthandler.dump_traceback_later(30, exit=True)  # shows where a hang is
client, rng = connect(sys.argv[1], run=f"interrupts-{os.getpid()}", timeout=10), random.Random(0)
small, large, table = problem(*SMALL), problem(*LARGE), np.ones((600, 1000), "float32")
client.put("table", table)
client.cross_entropy(*small)

CALLS = {
    "small op": lambda: client.cross_entropy(*small),
    "large op": lambda: client.cross_entropy(*large),
    "unary": lambda: client.attach("table"),
    "put": lambda: client.put("other", table, exists="replace"),
    "get": lambda: client.get("table"),
    "op's future": lambda: client.futures.cross_entropy(*small).result(),
    "cancel": lambda: client.futures.cross_entropy(*small).cancel(),
    "wait": lambda: wait([client.futures.cross_entropy(*small)]),
    "unary future": lambda: client.futures.attach("table").result(),
}

def check():
    assert_works(client)
    assert_works(client, LARGE)
    assert (client.get("table") == table).all()
"""

# Calls until SIGALRM, which comes at a random moment, has been handled.
AT_RANDOM = """
def on_alarm(*_):
    global handled
    handled = True
    handle()

def interrupt(call):
    global handled
    handled = False
    with contextlib.suppress(SystemExit):
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-3))
        while not handled:
            call()

signal.signal(signal.SIGALRM, on_alarm)
# Python drops what a handler raises in a finalizer.
sys.unraisablehook = lambda raised: raised.exc_type is SystemExit or sys.__unraisablehook__(raised)
"""


def run(script, server, *arguments):
    run_python(START + AT_RANDOM + textwrap.dedent(script), server.address, *arguments)


def test_the_client_stays_usable_wherever_a_handler_raises(server):
    script = """
        handle = sys.exit
        for name, call in CALLS.items():
            for _ in range(300 if name in ("small op", "unary", "op's future") else 30):
                interrupt(call)
            check()
        assert signal.getsignal(signal.SIGALRM) is on_alarm
        client.delete("table"), client.delete("other")
        client.close()
    """
    run(script, server)


def test_a_handler_may_call_the_client(server):
    script = """
        def handle():
            assert_works(client)
            client.futures.cross_entropy(*small).result(10)
            client.attach("table")

        for name, call in CALLS.items():
            for _ in range(60 if name in ("small op", "unary", "op's future") else 10):
                interrupt(call)
        check()
        client.delete("table"), client.delete("other")
    """
    run(script, server)


def test_a_handler_may_raise_in_the_standard_waits_for_futures(tcp_server):
    script = """
        handle = sys.exit
        with ThreadPoolExecutor(1) as other:
            for waiting in [wait, lambda futures: list(as_completed(futures))] * 150:
                futures = [client.futures.cross_entropy(*small) for _ in range(4)]
                interrupt(lambda: waiting(futures))
                assert not other.submit(wait, futures, 10).result().not_done
        check()
        client.delete("table")
    """
    run(script, tcp_server)


def test_a_close_that_is_interrupted_still_ends_the_calls_in_flight(gated):
    script = """
        import signal
        from support.problems import SMALL, problem
        from lossd.client import connect

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        client = connect(sys.argv[1])
        futures = [client.futures.cross_entropy(*problem(*SMALL)) for _ in range(2)]
        for future in futures:
            future.add_done_callback(lambda _: signal.raise_signal(signal.SIGTERM))
        try:
            client.close()
        except SystemExit:
            print(*[type(future.exception(5)).__name__ for future in futures])
    """
    with gated.busy():
        assert run_python(script, gated.address) == "Cancelled Cancelled\n"


def test_every_kind_of_wait_is_interrupted_and_the_handlers_error_is_not_retried(server):
    script = """
        from lossd.client import Unavailable

        def give_up(*_):
            raise Unavailable("from the handler")

        signal.signal(signal.SIGALRM, give_up)
        del CALLS["cancel"]
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        for name, call in CALLS.items():
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                call()
            except Unavailable as error:
                assert str(error) == "from the handler", name
            else:
                raise AssertionError(name)
        os.kill(int(sys.argv[2]), signal.SIGCONT)
        check()
        client.delete("table"), client.delete("other")
    """
    try:
        run(script, server, server.process.pid)
    finally:
        server.process.send_signal(signal.SIGCONT)
