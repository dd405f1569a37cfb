"""Backward passes of lookups that are held back, so that they travel together and with the next call of their round."""

import threading
from collections.abc import Callable, Hashable, Iterable

from ._backward import Backward, merged
from ._concurrency.forks import Origin
from ._handles import Handle
from ._transports.base import Request, Transport

_MOST_BYTES = 64 * 1024**2  # that are held, and so that one call then has
# Of passes for one table, as under gradient accumulation. Their call must fit where each alone would have.
_MOST_REPEATED_BYTES, _MOST_REPEATS = 4 * 1024**2, 64


class Held:
    """A client's, which its threads share. Each stays here until the server has answered that it has counted."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._keep([])
        self._sent: dict[Backward, Request] = {}  # with tickets, so that each counts once however often it is sent
        self._lock, self._origin = threading.Lock(), Origin()

    def _keep(self, passes: Iterable[Backward]) -> None:
        kept, self._by_key, self._nbytes = list(passes), dict[Hashable, list[Backward]](), 0
        for each in kept:
            self._count(each)
        self._passes = kept

    def _count(self, backward: Backward) -> None:
        self._nbytes += backward.nbytes
        for handle in backward.handles:
            self._by_key.setdefault(handle.key, []).append(backward)

    def __bool__(self) -> bool:
        if not self._origin.is_here():  # they are the parent's to send
            self._reset()
        return bool(self._passes)

    def add(self, backward: Backward, transport: Transport) -> bool:
        """A copy of it, unless too much is held."""
        is_first, nbytes = not self, backward.nbytes
        repeats = {each: each.nbytes for handle in backward.handles for each in self._by_key.get(handle.key, ())}
        if repeats and (len(repeats) >= _MOST_REPEATS or sum(repeats.values(), nbytes) > _MOST_REPEATED_BYTES):
            return False
        if self._nbytes + nbytes > _MOST_BYTES:
            return False
        # A single feature waits to be joined with others, and its rows are summed then.
        summed = backward.for_network(transport) if len(backward.bags.tables) > 1 else None
        copy = summed or backward.copied(transport.empty_input if is_first else transport.empty)
        with self._lock:
            self._passes.append(copy)
            self._count(copy)
        return True

    def handles(self) -> list[Handle]:
        return [handle for each in list(self._passes) for handle in each.handles] if self else []

    def sent_with(self, handles: Iterable[Handle]) -> list[Handle]:
        """The other handles of passes for these that were sent, and whose answer was an error or did not come."""
        keys = {each.key for each in handles}
        return [
            handle
            for each in list(self._sent)
            if each.is_for(keys)
            for handle in each.handles
            if handle.key not in keys
        ]

    def calls_for(
        self, handles: Iterable[Handle], transport: Transport, request_of: Callable[[Backward], Request]
    ) -> list[tuple[Backward, Request]]:
        """As few as hold all that is for these handles, in the order in which they were held."""
        if not self:
            return []
        keys = {each.key for each in handles}
        with self._lock:
            chosen = dict.fromkeys(each for each in self._passes if each.is_for(keys))
            calls = {each: self._sent[each] for each in chosen if each in self._sent}
            unsent = [each for each in chosen if each not in calls]
            for dtype in dict.fromkeys(each.bags.dtype for each in unsent):
                alike = [each for each in unsent if each.bags.dtype == dtype]
                is_ready = len(alike) == 1 and not alike[0].has_other_tables()
                whole = alike[0] if is_ready else merged(alike, transport)
                if len(alike) > 1 or len(whole.bags.tables) == 1:
                    whole = whole.for_network(transport) or whole
                calls[whole] = request_of(whole)
            self._keep([*[each for each in self._passes if each not in chosen], *calls])
            self._sent |= calls
        return list(calls.items())

    def remove(self, backward: Backward) -> None:
        with self._lock:
            self._keep(each for each in self._passes if each is not backward)
            self._sent.pop(backward, None)

    def drop(self, handles: Iterable[Handle], *, was_sent_along: bool = False) -> None:
        """For handles whose round is over. What `was_sent_along` with the step that ended it has counted."""
        if not self:
            return
        keys = {each.key for each in handles}
        with self._lock:
            for each in [each for each in self._passes if each.is_for(keys)]:
                others = [handle for handle in each.handles if handle.key not in keys]
                was_sent = self._sent.pop(each, None) is not None
                for handle in others if was_sent and not was_sent_along else ():
                    handle.is_in_doubt = True
                each.handles = [] if was_sent else others
            self._keep(each for each in self._passes if each.handles)
