"""The server's parameters by name, and the memory that they take."""

import contextlib
from collections.abc import Iterator, Sequence

from ...protos.errors import InvalidArgument, NotFound, quoted
from ...protos.tensors import Spec
from ..admission import Budget
from ..kernels import DeviceArray
from ..ops.stages import byte_count, sizes
from .parameter import Name, Parameter
from .storage import Storage

_LONGEST_NAME = 256
_OBJECT_BYTES = 4096  # of any parameter, so that empty ones cannot pile up for free


def check_name(what: str, name: str, *, may_be_empty: bool = False) -> None:
    if len(name) > _LONGEST_NAME or not (name or may_be_empty):
        raise InvalidArgument(
            f"the {what} {quoted(name)} has {len(name)} characters, but needs from 1 to {_LONGEST_NAME}."
        )


def bytes_of(spec: Spec, arrays: int) -> int:
    """What a parameter with so many arrays takes from the budget."""
    return _OBJECT_BYTES + arrays * byte_count(spec)


class Store:
    """For use on the event loop only. Nothing is ever evicted."""

    def __init__(self, storage: Storage, budget: Budget) -> None:
        self.storage, self.budget = storage, budget
        self.own: dict[Name, Parameter] = {}
        self.common: dict[str, Parameter] = {}  # from the server's files, and frozen, for every run

    def count(self) -> int:
        return len(self.own) + len(self.common)

    def nbytes(self) -> int:
        return self.budget.resident

    def look_up(self, name: Name) -> Parameter | None:
        return self.own.get(name) or self.common.get(name.name)

    def find(self, name: Name) -> Parameter:
        if parameter := self.look_up(name):
            return parameter
        raise NotFound(f"{name} is not on this server. It may have been deleted, or the server may have restarted.")

    def cost_of(self, name: Name) -> int:
        """What `remove` would give back to the budget."""
        return _OBJECT_BYTES + self.own[name].nbytes if name in self.own else 0

    def of_run(self, run: str) -> list[Parameter]:
        return [parameter for name, parameter in self.own.items() if name.run == run]

    @contextlib.contextmanager
    def room(self, nbytes: int, what: str) -> Iterator[None]:
        """Sets memory aside, for good unless the block fails."""
        self.budget.reserve_resident(nbytes, what)
        try:
            yield
        except BaseException:
            self.budget.release_resident(nbytes)
            raise

    async def blank(self, name: Name, spec: Spec, *, trainable: bool, upload: int = 0) -> Parameter:
        """Zeros, for which the caller has made room. Calls find it once it is added."""
        shape = sizes(spec)
        value = await self.storage.full(shape, spec.dtype)
        grad = await self.storage.full(shape, spec.dtype) if trainable else None
        return Parameter(name, value, grad, upload=upload)

    def add(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            self.remove(parameter.name)
            self.own[parameter.name] = parameter

    def remove(self, name: Name) -> bool:
        """Calls that are using it keep its arrays until they end."""
        self.budget.release_resident(self.cost_of(name))
        if gone := self.own.pop(name, None):
            gone.is_gone = True
        return gone is not None

    def set_state(self, parameter: Parameter, state: dict[str, DeviceArray], *, paid_for: int = 0) -> None:
        """`paid_for` of the arrays are new ones, for which the caller has made room."""
        freed = paid_for if parameter.is_gone else len(parameter.state) + paid_for - len(state)
        self.budget.release_resident(freed * parameter.value.nbytes)
        parameter.state = state

    def check_own(self, name: Name) -> None:
        if name not in self.own and name.name in self.common:
            raise InvalidArgument(f"{name} comes from a file that the server loaded, so it cannot be changed.")
