"""Put: a parameter from a caller's bytes or from a distribution."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator

import numpy as np

from ...protos import lossd_pb2 as pb
from ...protos import parameters_pb2 as messages
from ...protos.errors import AlreadyExists, InvalidArgument, quoted
from ...protos.tensors import FLOATS, Slot, Spec, decode_spec
from ..kernels import Launch, arithmetic_type
from ..ops.stages import Stage, in_waves
from .locks import holding
from .parameter import Name, Parameter
from .storage import Storage, assignment
from .store import Store, bytes_of, check_name
from .training import end_round

_DRAWN_AT_ONCE = 2**18  # from one generator. To change it would change what a seed gives.


async def put(store: Store, request: messages.PutRequest, data: AsyncIterator[bytes]) -> Parameter:
    name, sent = Name.of(request.parameter), _check(request)
    stored = Spec(sent.shape, arithmetic_type(sent.dtype) if request.trainable else sent.dtype)
    if existing := await _existing(store, name, stored, request):
        return existing
    nbytes = bytes_of(stored, 1 + request.trainable)
    with store.room(nbytes, f"{name}, with its gradient," if request.trainable else str(name)):
        parameter = await store.blank(name, stored, trainable=request.trainable, upload=request.upload)
        if request.HasField("distribution"):
            drawing = _drawing(parameter, request.distribution)
            for wave in in_waves(store.storage.backend, drawing, lambda *_: None):  # so that it ends with its caller
                await store.storage.run(wave)
        else:
            await _receive(store.storage, parameter, sent, data)
        existing = await _existing(store, name, stored, request)  # another upload may have ended first
    if existing:
        store.budget.release_resident(nbytes)
        return existing
    store.add([parameter])
    return parameter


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


async def _existing(store: Store, name: Name, spec: Spec, request: messages.PutRequest) -> Parameter | None:
    """The parameter to answer with, or None if a new one is to be stored."""
    parameter = store.look_up(name)
    if parameter is None or (request.upload and request.upload == parameter.upload):
        return parameter
    if request.if_exists == messages.IF_EXISTS_REPLACE:
        store.check_own(name)
        return None
    if not request.if_exists:
        raise AlreadyExists(
            f"{name} exists. Pass exists='attach' to use it or exists='replace' to replace it, or choose "
            "another name or run."
        )
    # A trainable parameter is stored in a wider type than it was sent in, and can be read all the same.
    dtype = spec.dtype if parameter.gradient is None else arithmetic_type(spec.dtype)
    if parameter.spec != Spec(spec.shape, dtype) or (request.trainable and parameter.gradient is None):
        found, wanted = ("trainable" if each else "frozen" for each in (parameter.gradient, request.trainable))
        raise AlreadyExists(f"{name} exists as a {found} {parameter.spec}, but the call is for a {wanted} {spec}.")
    if request.if_exists == messages.IF_EXISTS_TAKE_OVER and parameter.gradient:
        await asyncio.shield(_take_over(store.storage, parameter, request.upload))
    return parameter


async def _take_over(storage: Storage, parameter: Parameter, upload: int) -> None:
    """Must not be cut short, or the next job could add to a gradient that is still being cleared."""
    with await holding(exclusive=[parameter.grad_lock]):
        await end_round(storage, [parameter])
        parameter.incarnation, parameter.upload = secrets.randbits(64), upload


async def _receive(storage: Storage, parameter: Parameter, sent: Slot, data: AsyncIterator[bytes]) -> None:
    received, itemsize = 0, sent.dtype.itemsize
    async for chunk in data:
        if len(chunk) % itemsize or received + len(chunk) > sent.nbytes:
            raise InvalidArgument(
                f"a chunk has {len(chunk)} bytes, but needs whole elements of {sent.dtype} and at most the "
                f"{sent.nbytes - received} that are left."
            )
        await storage.write(parameter.value, received // itemsize, np.frombuffer(chunk, sent.dtype))
        received += len(chunk)
    if received < sent.nbytes:
        raise InvalidArgument(f"the upload ended after {received} of {sent.nbytes} bytes.")


def _drawing(parameter: Parameter, distribution: messages.Distribution) -> Stage:
    """Drawn on the host, so that every device gets the same elements."""
    value, center, spread, seed = parameter.value, distribution.center, distribution.spread, distribution.seed
    starts, is_normal = range(0, value.size, _DRAWN_AT_ONCE), distribution.kind.lower() == "normal"

    def launch(index: int) -> Launch:
        rng, size = np.random.default_rng([seed, index]), min(_DRAWN_AT_ONCE, value.size - starts[index])
        real = arithmetic_type(value.dtype)
        units = rng.standard_normal(size, real) if is_normal else 2 * rng.random(size, real) - 1
        return assignment(value, starts[index], center + spread * units)

    return Stage(len(starts), 32 * min(_DRAWN_AT_ONCE, value.size), launch)
