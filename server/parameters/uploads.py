"""Put: a parameter from a caller's bytes or from a distribution."""

import contextlib
import secrets
from collections.abc import AsyncIterator

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import AlreadyExists, InvalidArgument, quoted
from lossd.protos.tensors import FLOATS, Slot, Spec, decode_spec
from lossd.server.kernels import arithmetic_type

from .checkpoints.claims import Claims
from .distributions import checked_distribution, draw
from .holds import Hold
from .incoming import Incoming
from .locks import holding
from .parameter import Name, Parameter, Round
from .replacement import Source, replace
from .reservations import bytes_of
from .store import Store, check_name
from .training.gradients import end_round
from .training.joins import Joins
from .waiting import to_the_end


async def put(store: Store, claims: Claims, request: messages.PutRequest, data: AsyncIterator[bytes]) -> Parameter:
    change = request.upload if store.shard.count > 1 else 0
    with contextlib.ExitStack() as stack:
        upload = _Upload(store, claims, request, data, stack)
        stack.callback(claims.release_if_unused, upload.name.run)
        if await upload.may_replace():
            if request.trainable:
                stack.enter_context(claims.for_training(upload.name.run))
            async with store.holds.changing(upload.name, change, request.upload) as hold:
                if parameters := await replace(store, upload, hold):
                    return parameters[0]
    existing = store.find(upload.name)
    if request.if_exists == messages.IF_EXISTS_TAKE_OVER and existing.trainable and not upload.has_made(existing):
        async with store.holds.changing(upload.name, change, request.upload) as hold:
            await _take_over(store, existing, request.upload, hold)
    return existing


class _Upload(Source):
    def __init__(
        self,
        store: Store,
        claims: Claims,
        request: messages.PutRequest,
        data: AsyncIterator[bytes],
        stack: contextlib.ExitStack,
    ) -> None:
        self._store, self._claims, self._request = store, claims, request
        self.name, whole = Name.of(request.parameter), _check(request)
        self._sent = Slot.of(self.name.name, store.shard.spec(whole))
        self._spec = Spec(whole.shape, arithmetic_type(whole.dtype) if request.trainable else whole.dtype)
        self._incoming, is_drawn = stack.enter_context(Incoming(data, [self._sent])), request.HasField("distribution")
        self._distribution = checked_distribution(request.distribution, self.name.name) if is_drawn else None
        self.id = request.upload
        self.names, self.nbytes = [self.name], bytes_of(store.shard.spec(self._spec))
        self.label = str(self.name)

    def has_made(self, parameter: Parameter) -> bool:
        """Whether the request is one that was sent again."""
        return 0 != self._request.upload == parameter.upload

    async def may_replace(self) -> bool:
        """False if the parameter that has the name is the answer. Another upload may have ended first."""
        request, name, spec = self._request, self.name, self._spec
        if (parameter := self._store.look_up(name)) is None:
            return True
        if self.has_made(parameter):
            return False
        if request.if_exists == messages.IF_EXISTS_REPLACE:
            self._store.check_own(name)
            return True
        if not request.if_exists:
            raise AlreadyExists(
                f"{name} exists. Pass exists='attach' to use it or exists='replace' to replace it, or choose "
                "another name or run."
            )
        # A trainable parameter is stored in a wider type than it was sent in, and can be read all the same.
        dtype = arithmetic_type(spec.dtype) if parameter.trainable else spec.dtype
        held = Spec(parameter.whole_shape, parameter.spec.dtype)
        if held != Spec(spec.shape, dtype) or request.trainable > parameter.trainable:
            found, wanted = ("trainable" if each.trainable else "frozen" for each in (parameter, request))
            raise AlreadyExists(f"{name} exists as a {found} {held}, but the call is for a {wanted} {spec}.")
        return False

    async def secure(self) -> None:
        if self._distribution is None:
            await self._incoming.secure(self._claims, self.name)

    async def build(self) -> list[Parameter]:
        parameter = await self._store.blank(self.name, self._spec, trainable=self._request.trainable)
        parameter.upload, parameter.distribution = self._request.upload, self._distribution
        _identify(self._store, parameter)
        if self._distribution is None:
            await self._incoming.fill(self._store.storage, parameter.value, self._sent.dtype)
            await self._incoming.finish()
        else:
            await draw(self._store, parameter.value, self._distribution)
        return [parameter]


def _check(request: messages.PutRequest) -> Spec:
    name = request.parameter.name
    check_name("name", name)
    check_name("run", request.parameter.run, may_be_empty=True)
    sent = decode_spec(pb.TensorSpec(name=name, dtype=request.dtype, shape=request.shape))
    Slot.of(name, sent)  # which refuses unknown sizes
    if sent.dtype not in FLOATS and (request.trainable or request.HasField("distribution")):
        raise InvalidArgument(f"{quoted(name)} is {sent.dtype}, but must be a float to be trained or drawn.")
    if request.if_exists not in messages.IfExists.values():
        raise InvalidArgument(f"if_exists is {request.if_exists}, which stands for nothing.")
    return sent


def _identify(store: Store, parameter: Parameter) -> None:
    """All shards get one `upload`, and so agree on these without a word."""
    is_shard = store.shard.count > 1
    parameter.incarnation = parameter.lineage = parameter.upload if is_shard else secrets.randbits(64)


async def _take_over(store: Store, parameter: Parameter, upload: int, hold: Hold) -> None:
    """While all shards hold it, the old job commits no step, so the client can finish one that only some have taken."""

    async def shut_out() -> None:
        with store.commits.committing(upload, [parameter]):
            await end_round(store.storage, [parameter])
            parameter.upload, parameter.last_round, parameter.joins = upload, Round(-1), Joins()
            _identify(store, parameter)

    async def finish() -> None:
        with await holding(exclusive=[parameter.grad_lock]):
            await to_the_end(shut_out())

    with await holding(exclusive=[parameter.grad_lock]):  # after a step that has begun
        parameter.take_overs += 1
    try:
        await hold(finish)
    finally:
        parameter.take_overs -= 1
