"""`uninterrupted`, without a server."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, getsignal, raise_signal

import pytest
from support.servers import run_python

from lossd.client._concurrency.signals import sleep, uninterrupted, wait


class Interrupt(BaseException):
    pass


@pytest.fixture
def handled():
    """The signals whose handlers have run. That of SIGINT raises."""

    def handler(number, _):
        numbers.append(number)
        if number == SIGINT:
            raise Interrupt

    numbers = []
    before = {each: signal.signal(each, handler) for each in (SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGCHLD)}
    yield numbers
    after = {signal.signal(number, previous) for number, previous in before.items()}
    assert after <= {handler, signal.SIG_IGN}


def test_every_handler_runs_in_order_when_the_outermost_block_ends(handled):
    sent = [SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR1, SIGINT, SIGUSR2, SIGCHLD]
    with contextlib.suppress(Interrupt), uninterrupted():
        with uninterrupted():
            for number in sent:
                raise_signal(number)
        early = list(handled)
    assert (early, handled) == ([], sent)


def test_a_wait_is_interrupted_and_its_clean_up_is_not(handled):
    with contextlib.suppress(Interrupt), uninterrupted():
        threading.Timer(0.05, raise_signal, [SIGINT]).start()
        with pytest.raises(Interrupt):
            wait(threading.Event().wait, 30)
        raise_signal(SIGINT)
        handled.append("cleaned up")
    assert handled == [SIGINT, "cleaned up", SIGINT]


def test_a_wait_tells_whether_it_timed_out():
    with uninterrupted():
        assert not wait(threading.Event().wait, 0.05)
        assert wait(lambda timeout: timeout == 0, -1)


def test_a_grace_keeps_a_signal_back_at_the_waits_of_inner_blocks(handled):
    with uninterrupted():
        with uninterrupted(grace=60), uninterrupted():
            raise_signal(SIGTERM)
            raise_signal(SIGCHLD)
            sleep(0.05)
        assert not handled
        sleep(0)
        assert handled == [SIGTERM, SIGCHLD]


def test_a_grace_runs_out(handled):
    began = time.monotonic()
    with uninterrupted(grace=0.1):
        raise_signal(SIGINT)
        with pytest.raises(Interrupt):
            sleep(30)
    assert time.monotonic() - began >= 0.1


def test_a_second_signal_ends_the_grace_and_a_third_gets_a_fresh_one(handled):
    with uninterrupted(grace=60):
        raise_signal(SIGINT)
        raise_signal(SIGINT)
        with pytest.raises(Interrupt):
            sleep(30)
        raise_signal(SIGTERM)
        sleep(0.05)
        assert handled == [SIGINT, SIGINT]
    assert handled == [SIGINT, SIGINT, SIGTERM]


def test_a_handler_at_a_wait_has_blocks_of_its_own_and_may_set_handlers(handled):
    def handler(*_):
        with uninterrupted():
            raise_signal(SIGTERM)
            assert not handled
        assert handled == [SIGTERM]
        signal.signal(SIGUSR1, signal.SIG_IGN)

    signal.signal(SIGUSR1, handler)
    with uninterrupted():
        raise_signal(SIGUSR1)
        sleep(0)
        raise_signal(SIGHUP)
        assert handled == [SIGTERM]
    assert getsignal(SIGUSR1) == signal.SIG_IGN


def test_other_threads_neither_postpone_nor_run_handlers(handled):
    with ThreadPoolExecutor(1) as other:
        other.submit(uninterrupted().__enter__).result()
        raise_signal(SIGHUP)
        with uninterrupted():
            raise_signal(SIGTERM)
            other.submit(sleep, 0).result()
            assert handled == [SIGHUP]


def test_a_child_forked_in_a_block_has_the_handlers_but_not_the_pending_signals():
    script = """
        import os, signal
        from lossd.client._concurrency.signals import uninterrupted

        signal.signal(signal.SIGTERM, handler := lambda *_: print("handled", flush=True))
        with uninterrupted():
            signal.raise_signal(signal.SIGTERM)
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
            else:
                assert signal.getsignal(signal.SIGTERM) is handler
    """
    assert run_python(script) == "handled\n"


def test_signals_that_land_as_a_block_starts_or_ends_are_handled_and_leave_no_trace():
    script = """
        import random, signal, time
        from lossd.client._concurrency.signals import uninterrupted

        numbers, rng = (signal.SIGINT, signal.SIGALRM, signal.SIGUSR2), random.Random(0)
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        for _ in range(5000):
            inside, ends = False, time.monotonic() + 20
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 50e-6))
                while time.monotonic() < ends:
                    with uninterrupted():
                        inside = True
                        time.monotonic()
                        inside = False
                raise AssertionError("a signal was lost")
            except KeyboardInterrupt:
                assert not inside
            assert {signal.getsignal(number) for number in numbers} == {signal.default_int_handler}
    """
    run_python(script)
