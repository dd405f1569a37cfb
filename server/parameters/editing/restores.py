"""Restore: an edit from a checkpoint."""

from xxhash import xxh3_64_intdigest

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import NotFound, quoted
from lossd.server.kernels import DeviceArray
from lossd.server.parameters.checkpoints import transfers
from lossd.server.parameters.checkpoints.format import Entry, Reader
from lossd.server.parameters.checkpoints.runs import Checkpoints
from lossd.server.parameters.checkpoints.transactions import Phases
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.storage import Storage
from lossd.server.parameters.store import Store

from .edits import Editor
from .parts import VALUE, Content, SetState, SetValues, is_state


async def restore(
    store: Store,
    editor: Editor,
    checkpoints: Checkpoints,
    request: messages.RestoreRequest,
    phases: Phases,
    save: messages.SaveInfo | None = None,
) -> Parameter:
    of_state, parameter = is_state(request.part), await editor.find(request.writer)
    with await checkpoints.open(request.run, request.checkpoint, save) as reader:
        if not (entry := {each.name: each for each in reader.entries}.get(request.name)):
            raise NotFound(f"{reader.label} has no parameter {quoted(request.name)}.")
        saved = _Saved(store.storage, reader, entry, parameter, phases, of_state=of_state)
        if save:  # each shard's part has a revision of its own, but the shards compare their writes
            saved.id = repr((request.run, save.checkpoint, save.number, request.name)).encode()
        await phases.begun()
        await editor.make(request.writer, (SetState if of_state else SetValues)(store, parameter, saved))
    is_its_own = Name(request.run, request.name) == parameter.name and parameter.saved_in is not None
    if is_its_own and parameter.revisions == reader.revisions(entry):
        parameter.saved_in = {request.checkpoint, *(parameter.saved_in or ())}
    return parameter


class _Saved(Content):
    def __init__(
        self, storage: Storage, reader: Reader, entry: Entry, target: Parameter, phases: Phases, *, of_state: bool
    ) -> None:
        self._storage, self._reader, self._name, self._phases = storage, reader, entry.name, phases
        self._keys = entry.state if of_state else {VALUE: entry.value}
        self.specs = {name: reader.specs[key] for name, key in self._keys.items()}
        self.whole_specs = {name: reader.whole_specs[key] for name, key in self._keys.items()}
        self.distribution, self.algorithm, self.steps = entry.distribution, entry.algorithm, entry.steps
        self.revision, self.initial_state = reader.revisions(entry)[of_state], entry.initial_state
        if any(spec.dtype != target.spec.dtype for spec in self.specs.values()):
            self.revision = xxh3_64_intdigest(target.spec.dtype.name.encode(), self.revision)
        self.id = f"revision {self.revision}".encode()

    async def fill(self, name: str, array: DeviceArray) -> None:
        await transfers.fill(self._storage, array, self._reader, self._keys[name])

    async def finish(self) -> None:
        await self._phases.prepared()

    async def secure(self) -> None:
        await transfers.verify(self._storage, self._reader, list(self._keys.values()))
        await self._phases.prepared()

    def label(self, name: str) -> str:
        return f"the {name} of {quoted(self._name)} in {self._reader.label}"
