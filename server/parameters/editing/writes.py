"""Write: an edit from a caller's bytes, or from a distribution."""

from collections.abc import AsyncIterator

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import FLOATS, Array, Slot, decode_specs
from lossd.server.kernels import DeviceArray
from lossd.server.parameters.checkpoints.claims import Claims
from lossd.server.parameters.distributions import checked_distribution, draw
from lossd.server.parameters.incoming import Incoming
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.store import Store

from .edits import Editor
from .parts import IDS, ROWS, VALUE, RowContent, SetRows, SetState, SetValues, is_state

_LONGEST_ID = 64


async def write(
    store: Store, editor: Editor, claims: Claims, request: messages.WriteRequest, data: AsyncIterator[bytes]
) -> Parameter:
    sent = _Sent(store, claims, request, data)
    kind = _kind_of(request)
    parameter = await editor.find(request.writer)
    if kind is SetRows:  # which, unlike the others, builds on what is there
        store.find_as_seen(request.writer.parameter)
    with sent.incoming:
        await editor.make(request.writer, kind(store, parameter, sent))
    return parameter


def _kind_of(request: messages.WriteRequest) -> type[SetValues | SetRows | SetState]:
    names = [each.name for each in request.tensors]
    if not 0 < len(request.id) <= _LONGEST_ID:
        raise InvalidArgument(f"the write's id has {len(request.id)} bytes, but needs from 1 to {_LONGEST_ID}.")
    if request.HasField("distribution") and (is_state(request.part) or names != [VALUE]):
        raise InvalidArgument(f"only the tensor {VALUE!r} can be drawn.")
    if is_state(request.part):
        return SetState
    if names not in ([VALUE], [IDS, ROWS]):
        raise InvalidArgument(f"the tensors are {quoted(names)}, but must be {[VALUE]} or {[IDS, ROWS]}.")
    return SetValues if names == [VALUE] else SetRows


class _Sent(RowContent):
    def __init__(
        self, store: Store, claims: Claims, request: messages.WriteRequest, data: AsyncIterator[bytes]
    ) -> None:
        self._store, self._claims, self._name = store, claims, Name.of(request.writer.parameter)
        self.id, self.specs = request.id, decode_specs(request.tensors)
        self.algorithm, self.steps = request.algorithm, request.steps
        self._slots = {name: Slot.of(name, spec) for name, spec in self.specs.items()}
        if request.HasField("distribution"):
            if not all(spec.dtype in FLOATS for spec in self.specs.values()):
                raise InvalidArgument(f"{self._name} must be a float to be drawn.")
            self.distribution = checked_distribution(request.distribution, self._name.name)
        self.incoming = Incoming(data, () if self.distribution else self._slots.values())

    async def ids(self) -> Array:
        return await self.incoming.read(self._slots[IDS])

    async def fill(self, name: str, array: DeviceArray) -> None:
        if self.distribution:
            await draw(self._store, array, self.distribution)
        else:
            await self.incoming.fill(self._store.storage, array, self.specs[name].dtype)

    async def finish(self) -> None:
        await self.incoming.finish()

    async def secure(self) -> None:
        if not self.distribution:
            await self.incoming.secure(self._claims, self._name)
