"""Tasks that start at once."""

import asyncio

import pytest

from lossd.server.parameters.locks import RWLock
from lossd.server.scheduling.eager import start_now


async def value_of(future):
    return await future


def test_work_runs_until_it_waits_and_others_can_wait_for_the_same():
    async def main():
        (ready := asyncio.Future()).set_result(1)
        assert start_now(value_of(ready)).result() == 1
        assert isinstance(start_now(value_of(None)).exception(), TypeError)
        later = asyncio.Future()
        tasks = [asyncio.create_task(value_of(later)), start_now(value_of(later)), start_now(asyncio.sleep(0, 2))]
        await asyncio.sleep(0)
        later.set_result(2)
        assert await asyncio.gather(*tasks) == [2, 2, 2]

    asyncio.run(main())


def test_a_task_that_is_cancelled_before_its_first_turn_cancels_what_it_waits_for():
    async def main():
        lock = RWLock()
        assert lock.try_acquire(exclusive=True)
        (task := start_now(lock.acquire(exclusive=True))).cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert lock.is_held()
        lock.release()
        assert lock.try_acquire(exclusive=True)

    asyncio.run(main())
