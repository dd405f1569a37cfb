import asyncio
import functools

from lossd.server.parameters.locks import RWLock, holding, holding_now


def on_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


async def queue(lock, kinds):
    """A task for each r or w, in that order."""
    tasks = [asyncio.create_task(lock.acquire(exclusive=kind == "w")) for kind in kinds]
    await holders(tasks)
    return tasks


async def holders(tasks):
    for _ in range(5):
        await asyncio.sleep(0)
    return [place for place, task in enumerate(tasks) if task.done() and not task.cancelled()]


@on_a_loop
async def test_readers_share_it_but_do_not_overtake_a_writer():
    tasks = await queue(lock := RWLock(), "rrwrr")
    assert await holders(tasks) == [0, 1]
    lock.release()
    assert await holders(tasks) == [0, 1]
    lock.release()
    assert await holders(tasks) == [0, 1, 2]
    lock.release()
    assert await holders(tasks) == [0, 1, 2, 3, 4]


@on_a_loop
async def test_a_writer_that_gives_up_lets_the_readers_behind_it_in():
    tasks = await queue(RWLock(), "rwr")
    tasks[1].cancel()
    assert await holders(tasks) == [0, 2]


@on_a_loop
async def test_one_that_is_cancelled_as_it_gets_the_lock_gives_it_back():
    tasks = await queue(lock := RWLock(), "ww")
    lock.release()
    tasks[1].cancel()
    assert await holders(tasks) == [0]
    assert not lock.is_held()


@on_a_loop
async def test_one_that_holds_a_lock_can_go_on_to_a_higher_tier_past_one_that_waits_for_both():
    for _ in range(20):  # so that they lie in memory in either order
        high, low = RWLock(tier=1), RWLock(tier=0)
        with await holding(shared=[low]):
            both = asyncio.create_task(holding(exclusive=[high, low]))
            await holders([both])
            assert high.try_acquire(exclusive=True)
            high.release()
        await both


@on_a_loop
async def test_callers_that_list_locks_in_different_orders_do_not_deadlock():
    async def use(locks):
        for _ in range(3):
            with await holding(exclusive=locks):
                await asyncio.sleep(0)

    locks = [RWLock() for _ in range(3)]
    await asyncio.wait_for(asyncio.gather(use(locks), use(locks[::-1]), use(locks[1:])), 10)
    assert not any(lock.is_held() for lock in locks)


@on_a_loop
async def test_readers_pass_a_writer_until_those_that_it_found_have_left():
    locks = [RWLock(), RWLock()]
    slow = await holding(shared=locks[1:])
    writer = asyncio.create_task(holding(exclusive=locks))
    await holders([writer])
    passer = holding_now(shared=locks, exclusive=[])
    slow.release()
    assert await holders([writer]) == []
    assert not holding_now(shared=locks, exclusive=[])
    passer.release()
    assert await holders([writer]) == [0]
