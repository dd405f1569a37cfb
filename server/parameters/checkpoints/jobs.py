"""Which callers are alive, by their heartbeats, and so whose training a load would undo."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable

from lossd.server.parameters.parameter import Parameter

_SILENT_SECONDS = 5.0  # after which a caller counts as gone
_POLL_SECONDS = 0.05


class Heartbeats:
    def __init__(self) -> None:
        self._heard: OrderedDict[int, float] = OrderedDict()  # when each client last was, the longest ago first

    def hear(self, client: int, *, leaving: bool = False) -> None:
        self._heard.pop(client, None)
        self._forget_silent()
        if client and not leaving:
            self._heard[client] = time.monotonic()

    def is_heard(self, client: int) -> bool:
        self._forget_silent()
        return client in self._heard

    async def any_is_alive(self, clients: Collection[int]) -> bool:
        """A caller that was killed a moment ago looks alive, so this waits for a new heartbeat, or for silence."""
        asked = time.monotonic()
        while True:
            self._forget_silent()
            times = [self._heard[each] for each in clients if each in self._heard]
            if not times or max(times) > asked:
                return bool(times)
            await asyncio.sleep(_POLL_SECONDS)

    def _forget_silent(self) -> None:
        while self._heard and time.monotonic() - next(iter(self._heard.values())) > _SILENT_SECONDS:
            self._heard.popitem(last=False)


def job_of(client: int, parameters: Iterable[Parameter]) -> set[int]:
    """A client, and the ranks with which it trains any of these."""
    groups = [each.clients for parameter in parameters for each in (parameter.round, parameter.last_round)]
    return {client}.union(*[ranks for ranks in groups if client in ranks])
