"""A checkpoint as the source of new parameters."""

from xxhash import xxh3_64_intdigest

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, NotFound, quoted
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.replacement import Source
from lossd.server.parameters.store import Store

from . import transfers
from .format import Entry, Reader, tensors_of
from .jobs import Heartbeats, job_of
from .transactions import Phases


class Load(Source):
    def __init__(
        self, store: Store, heartbeats: Heartbeats, reader: Reader, request: messages.LoadRequest, phases: Phases
    ) -> None:
        self._store, self._heartbeats, self._reader, self._request = store, heartbeats, reader, request
        held = {entry.name: entry._replace(run=request.run) for entry in reader.entries}  # it may be another run's
        if request.frozen:
            held = {name: entry.frozen() for name, entry in held.items()}
        is_own = not request.HasField("from_run") or request.from_run == request.run
        self._phases, self._saved_in = phases, {request.checkpoint} if is_own else None
        if missing := [name for name in request.only if name not in held]:
            raise NotFound(f"{reader.label} has no parameter {quoted(missing[0])}.")
        self.entries: list[Entry] = [held[name] for name in dict.fromkeys(request.only or held)]
        self.id, self.names = request.id, [Name(entry.run, entry.name) for entry in self.entries]
        self.nbytes, self.label = transfers.bytes_for(reader, self.entries), reader.label

    async def check_undoes_no_training(self) -> None:
        if self._request.take_over:
            return
        job = job_of(self._request.client, self._store.of_run(self._request.run))
        for parameter in self._store.named(self.names):
            if await self._heartbeats.any_is_alive(parameter.trainers - job):
                raise Conflict(
                    f"another job is training {parameter.name}, and {self.label} would undo its work. Give each job a "
                    "run of its own. Pass only= to load some parameters, or take_over=True to shut that job out."
                )

    async def may_replace(self) -> bool:
        await self.check_undoes_no_training()
        await self._phases.prepared()
        return True

    async def secure(self) -> None:
        await transfers.verify(self._store.storage, self._reader, tensors_of(self.entries))

    async def build(self) -> list[Parameter]:
        parameters = [await transfers.read(self._store, self._reader, entry) for entry in self.entries]
        for parameter in parameters:
            parameter.saved_in = set(self._saved_in) if self._saved_in and parameter.steps else None
            if self.id:  # the same on every shard
                parameter.lineage = parameter.incarnation = xxh3_64_intdigest(parameter.name.name.encode(), self.id)
        return parameters
