"""The budget and its page cache, without a server."""

import mmap
import time

import numpy as np
import pytest

from lossd.client import Overloaded, TooLarge
from lossd.server.memory.budget import WAITING_SECONDS, Budget
from lossd.server.memory.pages import PageCache, mapped_block

MIB = 2**20


def lend(pages, memory, nbytes):
    """An array of ones. Private pages that are evicted read as zeros."""
    array = np.frombuffer(memoryview(memory), np.uint8, nbytes)
    pages.track(memory, array)
    array[:] = 1
    return array


def kept(memory):
    return np.count_nonzero(np.frombuffer(memory, np.uint8))


def test_only_the_excess_is_evicted_and_the_least_recently_used_first():
    pages, (old, new) = PageCache(), [mapped_block(4 * MIB).memory for _ in range(2)]
    budget = Budget(8 * MIB, pages=pages)
    lend(pages, old, 3 * MIB)
    lend(pages, new, 3 * MIB)
    budget.reserve_resident(2 * MIB, "a table")
    assert (kept(old), kept(new)) == (3 * MIB, 3 * MIB)
    budget.reserve_resident(4 * MIB, "a table")
    assert (kept(old), kept(new)) == (0, 2 * MIB)


def test_a_buffer_in_use_loses_only_the_pages_beyond_its_longest_tensor():
    pages, memory = PageCache(), mapped_block(4 * MIB).memory
    lend(pages, memory, 4 * MIB)
    views = [lend(pages, memory, nbytes)[1:] for nbytes in (MIB, 2 * MIB)]
    for expected in 2 * MIB, MIB:
        pages.shrink_to(0)
        assert kept(memory) == expected
        views.pop()


def test_a_buffer_that_is_gone_no_longer_counts():
    pages, memory = PageCache(), mapped_block(MIB).memory
    lend(pages, memory, MIB)
    lend(pages, mapped_block(MIB).memory, MIB)
    pages.shrink_to(MIB)
    assert kept(memory) == MIB


def test_an_evicted_region_of_any_size_keeps_its_contents():
    pages, region = PageCache(), mmap.mmap(-1, 100_001, mmap.MAP_SHARED)
    lend(pages, region, len(region))
    pages.shrink_to(0)
    assert kept(region) == len(region)


@pytest.fixture
def claimed():
    """A budget of 100, with a call of 30 in flight and a table of 80 that waits."""
    budget = Budget(100)
    budget.reserve(30)
    with pytest.raises(Overloaded):
        budget.reserve_resident(80, "a table")
    return budget


def test_new_calls_leave_room_for_a_refused_parameter_and_those_in_flight_may_finish(claimed):
    with pytest.raises(Overloaded, match="kept for a parameter"):
        claimed.reserve(10)
    claimed.reserve(40, held=30)
    claimed.release(40)
    claimed.reserve(20)
    claimed.reserve_resident(80, "a table")
    claimed.release_resident(80)
    claimed.reserve(80)


def test_a_claim_lapses_if_its_caller_does_not_come_back(claimed, monkeypatch):
    later = time.monotonic() + WAITING_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    claimed.reserve(70)


def test_a_parameter_that_never_fits_claims_nothing():
    budget = Budget(100)
    with pytest.raises(TooLarge):
        budget.reserve_resident(101, "a table")
    budget.reserve(100)
