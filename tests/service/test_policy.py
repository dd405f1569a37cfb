import random

from lossd.server.scheduling.policy import WorkQueue


def queue_of(**requests):
    """Each request is (slices, cost of a slice), and a batch may cost 10."""
    queue = WorkQueue(10)
    for name, (slices, cost) in requests.items():
        queue.add(name, slices, cost)
    return queue


def drain(queue):
    batches = []
    while queue:
        batches.append(" ".join(f"{name}{index}" for name, index in queue.take()))
    return batches


def test_a_lone_request_leaves_at_once():
    assert drain(queue_of(a=(1, 1))) == ["a0"]


def test_a_request_may_be_given_its_slices_a_few_at_a_time():
    queue = queue_of()
    queue.extend("a", range(2))
    assert queue.take() == [("a", 0)]
    queue.extend("a", range(2, 3))
    assert drain(queue) == ["a1", "a2"]
    queue.extend("a", range(3, 4))
    assert drain(queue) == ["a3"]


def test_an_empty_queue_gives_an_empty_batch():
    assert queue_of().take() == []


def test_small_requests_fill_batches_in_order_of_arrival():
    assert drain(queue_of(a=(1, 4), b=(1, 6), c=(1, 7), d=(1, 4), e=(1, 1))) == ["a0 b0", "c0", "d0 e0"]


def test_a_request_that_costs_more_than_a_batch_runs_alone():
    assert drain(queue_of(a=(1, 11), b=(1, 1), c=(1, 1))) == ["b0 c0", "a0"]


def test_large_requests_take_turns_by_the_slice():
    assert drain(queue_of(a=(3, 10), b=(2, 10))) == ["a0", "b0", "a1", "b1", "a2"]


def test_a_small_request_overtakes_a_large_one_that_has_begun():
    queue = queue_of(a=(3, 10))
    queue.take()
    queue.add("b", 1, 1)
    assert drain(queue) == ["b0", "a1", "a2"]


def test_small_requests_do_not_starve_a_large_one():
    assert drain(queue_of(a=(2, 10), b=(1, 10), c=(1, 10), d=(1, 10))) == ["b0", "a0", "c0", "a1", "d0"]


def test_taking_the_small_requests_leaves_the_large():
    queue = queue_of(a=(2, 1), b=(1, 1))
    assert queue.take_small() == [("b", 0)]
    assert drain(queue) == ["a0", "a1"]


def test_a_removed_request_runs_no_further():
    queue = queue_of(a=(3, 10), b=(1, 4), c=(1, 5))
    queue.remove("b")
    assert (queue.small_cost, "b" in queue, "c" in queue) == (5, False, True)
    assert [queue.take(), queue.take()] == [[("c", 0)], [("a", 0)]]
    queue.remove("a")
    queue.remove("a")
    assert not queue


def test_every_slice_leaves_once_and_in_order_under_any_traffic():
    rng, queue = random.Random(0), WorkQueue(10)
    waiting, costs = {}, {}
    for name in range(3000):
        action = rng.random()
        if action < 0.35:
            waiting[name], costs[name] = list(range(rng.choice([1, 1, 1, 4]))), rng.randint(0, 12)
            queue.add(name, len(waiting[name]), costs[name])
        elif action < 0.4 and waiting:
            gone = rng.choice(list(waiting))
            queue.remove(gone)
            del waiting[gone]
        else:
            batch = queue.take()
            assert bool(batch) == bool(waiting)
            assert len(batch) == 1 or sum(costs[each] for each, _ in batch) <= 10
            for each, index in batch:
                assert waiting[each].pop(0) == index
            waiting = {each: left for each, left in waiting.items() if left}
        assert bool(queue) == bool(waiting)
