from lossd.server.parameters.training.barrier import Barrier


def test_it_is_full_only_while_every_rank_waits():
    barrier = Barrier(2)
    barrier.arrive(1, "a")
    assert (barrier.waiting(), barrier.is_full()) == ([1], False)
    barrier.arrive(0, "b")
    assert barrier.is_full()
    barrier.leave(1, "a")
    assert not barrier.is_full()
    barrier.leave(0, "b")
    assert not barrier.waiting()


def test_a_rank_counts_once_and_stays_until_its_last_call_leaves():
    barrier = Barrier(2)
    for call in "first", "again":
        barrier.arrive(0, call)
    assert not barrier.is_full()
    barrier.arrive(1, "other")
    for _ in range(2):
        barrier.leave(0, "first")
    assert (barrier.is_full(), barrier.calls_of(0)) == (True, {"again"})


def test_a_rank_that_gave_up_is_blamed_only_if_all_have_come():
    barrier = Barrier(3)
    barrier.arrive(0, "a")
    barrier.arrive(1, "b")
    barrier.leave(1, "b")
    assert barrier.missing() == [2]
    barrier.arrive(2, "c")
    assert barrier.missing() == [1]
