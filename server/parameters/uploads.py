"""Put: a parameter from a caller's bytes or from a distribution."""

import contextlib
import hashlib
import math
import secrets
import tempfile
from collections.abc import AsyncIterator
from typing import IO, Any

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import AlreadyExists, InvalidArgument, TooLarge, quoted
from lossd.protos.tensors import FLOATS, Slot, Spec, decode_spec
from lossd.server.kernels import DeviceArray, Launch, arithmetic_type
from lossd.server.ops.core.stages import in_waves
from lossd.server.scheduling.task import Stage

from .checkpoints.claims import Claims
from .locks import holding
from .parameter import Name, Parameter, Round
from .replacement import Source, replace
from .reservations import bytes_of
from .storage import CHUNK_BYTES, assignment
from .store import Store, check_name
from .training.gradients import end_round
from .waiting import on_thread, to_the_end

_DRAWN_AT_ONCE = 2**18  # from one generator. To change it would change what a seed gives.


async def put(store: Store, claims: Claims, request: messages.PutRequest, data: AsyncIterator[bytes]) -> Parameter:
    with contextlib.ExitStack() as stack:
        upload = _Upload(store, claims, request, data, stack)
        stack.callback(claims.release_if_unused, upload.name.run)
        if await upload.may_replace():
            if request.trainable:
                stack.enter_context(claims.for_training(upload.name.run))
            if parameters := await replace(store, upload):
                return parameters[0]
    existing = store.find(upload.name)
    if request.if_exists == messages.IF_EXISTS_TAKE_OVER and existing.trainable and not upload.has_made(existing):
        await _take_over(store, existing, request.upload)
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
        self._store, self._claims, self._request, self._stack = store, claims, request, stack
        self.name, self._sent = Name.of(request.parameter), _check(request)
        self._spec = Spec(
            self._sent.shape, arithmetic_type(self._sent.dtype) if request.trainable else self._sent.dtype
        )
        self._data, self._is_drawn = _checked_chunks(data, self._sent), request.HasField("distribution")
        self.id = request.upload
        self.names, self.nbytes = [self.name], bytes_of(self._spec, 1 + request.trainable)
        self.label = f"{self.name}, with its gradient," if request.trainable else str(self.name)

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
        if parameter.spec != Spec(spec.shape, dtype) or request.trainable > parameter.trainable:
            found, wanted = ("trainable" if each.trainable else "frozen" for each in (parameter, request))
            raise AlreadyExists(f"{name} exists as a {found} {parameter.spec}, but the call is for a {wanted} {spec}.")
        return False

    async def secure(self) -> None:
        """The caller may leave at any byte, so they all go to disk first."""
        if self._is_drawn:
            return
        try:
            folder = self._stack.enter_context(self._claims.for_writing(self.name.run))
            file = self._stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115  # the stack closes it
            async for chunk in self._data:
                await on_thread(file.write, chunk)
            file.flush()
        except OSError as error:
            raise TooLarge(
                f"{self.name} does not fit beside the one that it replaces, and cannot wait in the server's state "
                f"folder: {error.strerror or error}. Delete the old one first."
            ) from None
        self._data = _chunks_in(file)

    async def build(self) -> list[Parameter]:
        storage, received = self._store.storage, 0
        parameter = await self._store.blank(self.name, self._spec, trainable=self._request.trainable)
        parameter.upload = self._request.upload
        if self._is_drawn:
            parameter.distribution = _distribution(self._request)
            drawing = _drawing(parameter.value, **parameter.distribution)
            for wave in in_waves(storage.backend, drawing, lambda *_: None):  # so that it ends with its caller
                await storage.run(wave)
        else:
            async for chunk in self._data:
                await storage.write(parameter.value, received, elements := np.frombuffer(chunk, self._sent.dtype))
                received += len(elements)
        return [parameter]


def _check(request: messages.PutRequest) -> Slot:
    name = request.parameter.name
    check_name("name", name)
    check_name("run", request.parameter.run, may_be_empty=True)
    sent = Slot.of(name, decode_spec(pb.TensorSpec(name=name, dtype=request.dtype, shape=request.shape)))
    if sent.dtype not in FLOATS and (request.trainable or request.HasField("distribution")):
        raise InvalidArgument(f"{quoted(name)} is {sent.dtype}, but must be a float to be trained or drawn.")
    if request.if_exists not in messages.IfExists.values():
        raise InvalidArgument(f"if_exists is {request.if_exists}, which stands for nothing.")
    if request.HasField("distribution"):
        drawn = request.distribution
        if drawn.kind.lower() not in ("normal", "uniform"):
            raise InvalidArgument(f"the distribution is {quoted(drawn.kind)}, but must be 'normal' or 'uniform'.")
        if not (math.isfinite(drawn.center) and 0 <= drawn.spread < math.inf):
            raise InvalidArgument(
                f"the distribution has center {drawn.center} and spread {drawn.spread}, but needs finite ones, "
                "and a spread of 0 or more."
            )
    return sent


async def _take_over(store: Store, parameter: Parameter, upload: int) -> None:
    async def shut_out() -> None:
        with store.commits.committing(upload, [parameter]):
            await end_round(store.storage, [parameter])
            parameter.incarnation, parameter.lineage = secrets.randbits(64), secrets.randbits(64)
            parameter.upload, parameter.last_round = upload, Round(-1)

    with await holding(exclusive=[parameter.grad_lock]):
        await to_the_end(shut_out())


async def _checked_chunks(data: AsyncIterator[bytes], sent: Slot) -> AsyncIterator[bytes]:
    received = 0
    async for chunk in data:
        if len(chunk) % sent.dtype.itemsize or received + len(chunk) > sent.nbytes:
            raise InvalidArgument(
                f"a chunk has {len(chunk)} bytes, but needs whole elements of {sent.dtype} and at most the "
                f"{sent.nbytes - received} that are left."
            )
        yield chunk
        received += len(chunk)
    if received < sent.nbytes:
        raise InvalidArgument(f"the upload ended after {received} of {sent.nbytes} bytes.")


async def _chunks_in(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while chunk := await on_thread(file.read, CHUNK_BYTES):
        yield chunk


def _distribution(request: messages.PutRequest) -> dict[str, Any]:
    given, of_name = request.distribution, hashlib.sha256(request.parameter.name.encode()).digest()[:8]
    seed = given.seed if given.HasField("seed") else int.from_bytes(of_name, "little")
    return {"kind": given.kind.lower(), "center": given.center, "spread": given.spread, "seed": seed}


def _drawing(value: DeviceArray, kind: str, center: float, spread: float, seed: int) -> Stage:
    """Drawn on the host, so that every device gets the same elements."""
    starts, real = range(0, value.size, _DRAWN_AT_ONCE), arithmetic_type(value.dtype)

    def launch(index: int) -> Launch:
        rng, size = np.random.default_rng([seed, index]), min(_DRAWN_AT_ONCE, value.size - starts[index])
        units = rng.standard_normal(size, real) if kind == "normal" else 2 * rng.random(size, real) - 1
        return assignment(value, starts[index], center + spread * units)

    return Stage(len(starts), 32 * min(_DRAWN_AT_ONCE, value.size), launch)
