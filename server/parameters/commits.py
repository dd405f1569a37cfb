"""What became of recent puts, loads and writes, for a caller whose time ran out before the answer."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from lossd.protos.errors import Cancelled
from lossd.protos.parameters_pb2 import SettleResponse

from .parameter import Parameter

WITHDRAWN = "the call was withdrawn. Nothing was changed."

_MOST_REMEMBERED = 256


class Commits:
    def __init__(self) -> None:
        self._outcomes: OrderedDict[int, SettleResponse] = OrderedDict()  # by the call's id

    def settle(self, call: int) -> SettleResponse:
        """Withdraws a call that has not begun to take effect."""
        return self._outcomes.get(call) or self._record(call, SettleResponse())

    @contextlib.contextmanager
    def committing(self, call: int, parameters: Sequence[Parameter]) -> Iterator[None]:
        """The block puts the parameters in place, and the list holds them once it has."""
        self.check_not_withdrawn(call)
        self._record(call, SettleResponse(is_under_way=True))
        try:
            yield
        finally:
            self._record(call, SettleResponse(parameters=[each.describe() for each in parameters]))

    def check_not_withdrawn(self, call: int) -> None:
        if self._outcomes.get(call) == SettleResponse():
            raise Cancelled(WITHDRAWN)

    def _record(self, call: int, outcome: SettleResponse) -> SettleResponse:
        if call:
            self._outcomes[call] = outcome
            if len(self._outcomes) > _MOST_REMEMBERED:
                self._outcomes.popitem(last=False)
        return outcome
