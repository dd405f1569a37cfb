"""What stands for a tensor that is not in this process: a resident one, or one that the server will draw."""

import functools
import operator
import secrets
from collections.abc import Iterable

from numpy.typing import DTypeLike

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, InvalidArgument, quoted
from lossd.protos.tensors import Spec, dtype_of

from ._checks import checked_number


class Handle:
    """A parameter on the server. Calls accept it wherever they do a tensor.

    `steps` counts its optimizer's updates, `algorithm` is that optimizer or "", and `state_names` are its arrays'.
    `nbytes` includes those and the gradient. All are as of the last call that gave, read, wrote or stepped the handle.
    One that `is_from_file` was loaded by the server's --load, and cannot be changed.
    """

    def __init__(self, info: messages.ParameterInfo, rank: int = 0, world_size: int = 1) -> None:
        self.run, self.name = info.parameter.run, info.parameter.name
        self.dtype, self.trainable, self.is_from_file = dtype_of(info.dtype), info.trainable, info.is_from_file
        self.rank, self.world_size = rank, world_size
        self._writer = secrets.randbits(64)
        self.follow(info)

    def __repr__(self) -> str:
        kind = "trainable" if self.trainable else "frozen"
        return f"<{kind} parameter {self.name!r}: {self.shape} of {self.dtype}, {self.steps} steps>"

    def refresh(self, info: messages.ParameterInfo) -> None:
        """Take note of what the parameter holds, and stay in this round."""
        self.shape, self.steps, self.nbytes = tuple(info.shape), info.steps, info.bytes
        self.algorithm, self.state_names = info.algorithm, tuple(info.state_names)
        self.epoch: int = info.parameter.epoch

    def follow(self, info: messages.ParameterInfo) -> None:
        """Move on to the round that the server is in."""
        self.refresh(info)
        self._incarnation, self._round, self.rejoins = info.incarnation, info.round, info.rejoins
        self.key = self._incarnation, self.rank  # the same for handles that add to one rank's gradient
        self.is_in_doubt = False  # about a write to its gradient
        self.may_be_synced = False  # so that the server may refuse what is added to its gradient
        self.has_unreported_step = False  # one that raised, and has turned out to be taken

    def rejoin(self, info: messages.ParameterInfo) -> None:
        rejoins = self.rejoins + 1  # a quick rank may have made its next one already
        (self.refresh if info.round == self._round else self.follow)(info)
        self.rejoins = rejoins

    def is_not_ahead_of(self, info: messages.ParameterInfo) -> bool:
        """Whether that describes this very parameter, in this round or a later one."""
        return info.incarnation == self._incarnation and info.round >= self._round

    def is_replaced_by(self, info: messages.ParameterInfo) -> bool:
        is_named = (self.run, self.name) == (info.parameter.run, info.parameter.name)
        return is_named and info.incarnation != self._incarnation

    def is_in_step_with(self, other: "Handle") -> bool:
        return (self._incarnation, self._round) == (other._incarnation, other._round)

    def ticket(self, client: int, sequence: int = 0, *, to_drop: bool = False) -> pb.Ticket:
        if self.is_in_doubt and not to_drop:
            raise Conflict(
                f"a call that adds to the gradient of {self.name!r} got no answer, so it may have counted or not. "
                "Skip this step."
            )
        ticket = pb.Ticket()
        ticket.CopyFrom(
            _ticket(self.run, self.name, self._incarnation, self.rank, self.world_size, self._writer, client)
        )
        ticket.round, ticket.sequence = self._round, sequence or new_sequence()
        return ticket


def new_sequence() -> int:
    """A count would repeat in a copy of a handle, or after a fork."""
    return secrets.randbits(64)


@functools.lru_cache(maxsize=4096)
def _ticket(run: str, name: str, incarnation: int, rank: int, world_size: int, writer: int, client: int) -> pb.Ticket:
    """The part that stays from round to round, which is several times quicker to copy than to make."""
    parameter = pb.ParameterName(run=run, name=name)
    return pb.Ticket(
        parameter=parameter, incarnation=incarnation, rank=rank, world_size=world_size, writer=writer, client=client
    )


type Handles = Handle | Iterable[Handle]


def distinct(handles: Iterable[Handle]) -> list[Handle]:
    """The first of those that add to one gradient."""
    first: dict[object, Handle] = {}
    for handle in handles:
        first.setdefault(handle.key, handle)
    return list(first.values())


def listed(parameters: Handles) -> list[Handle]:
    handles = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    if not all(isinstance(each, Handle) for each in handles):
        raise InvalidArgument(f"parameters must be handles from put or attach; got {quoted(parameters)}.")
    return handles


class Drawn:
    """Random elements, each of which depends on its position and on the seed, or else on the parameter's name."""

    def __init__(
        self, shape: int | Iterable[int], dtype: DTypeLike, kind: str, center: float, spread: float, seed: int | None
    ) -> None:
        if type(dtype).__module__ == "torch":
            dtype = str(dtype).removeprefix("torch.")
        if seed is not None and not hasattr(seed, "__index__"):
            raise InvalidArgument(f"seed must be an integer; got {quoted(seed)}.")
        self.spec = Spec(shape if isinstance(shape, Iterable) else [shape], dtype)
        self.distribution = messages.Distribution(
            kind=kind, center=center, spread=spread, seed=None if seed is None else operator.index(seed) % 2**64
        )


class Normal(Drawn):
    """A tensor for `put` or `assign` that the server draws from a normal distribution."""

    def __init__(
        self,
        shape: int | Iterable[int],
        mean: float = 0.0,
        std: float = 1.0,
        *,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(shape, dtype, "normal", checked_number("mean", mean), checked_number("std", std), seed)


class Uniform(Drawn):
    """A tensor for `put` or `assign` that the server draws evenly from `low` to `high`."""

    def __init__(
        self,
        shape: int | Iterable[int],
        low: float = 0.0,
        high: float = 1.0,
        *,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        low, high = checked_number("low", low), checked_number("high", high)
        center, spread = (low, 0.0) if low == high else ((low + high) / 2, (high - low) / 2)
        super().__init__(shape, dtype, "uniform", center, spread, seed)
