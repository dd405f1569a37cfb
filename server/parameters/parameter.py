"""A resident parameter, and the round of training that it is in."""

import math
import secrets
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2
from lossd.protos.errors import Conflict, InvalidArgument, parameter_label
from lossd.protos.tensors import Array, Spec, dtype_code
from lossd.server.kernels import DeviceArray

from .gradient import Gradient
from .locks import RWLock
from .reservations import OBJECT_BYTES, Reservation
from .revisions import NO_STATE, History, new_revision
from .training.joins import Joins
from .training.optimizers import state_shape

_MOST_RANKS = 2**16


class Name(NamedTuple):
    run: str
    name: str

    @classmethod
    def of(cls, message: pb.ParameterName) -> "Name":
        return cls(message.run, message.name)

    def __str__(self) -> str:
        return parameter_label(self.run, self.name)


@dataclass(slots=True)
class Round:
    number: int = 0
    world_size: int = 0  # until a rank has come
    writers: dict[int, int] = field(default_factory=dict)  # by rank
    clients: set[int] = field(default_factory=set)
    writes: set[tuple[int, int]] = field(default_factory=set)  # the rank and sequence number of those applied
    withdrawn: set[tuple[int, int]] = field(default_factory=set)  # the same, of steps that must not be
    collectives: dict[Hashable, Any] = field(
        default_factory=dict
    )  # those of `collectives.py` that this parameter leads
    scalings: int = 0  # of the gradient, each of which outdates its norm
    scalings_before: dict[tuple[int, int], int] = field(default_factory=dict)  # each Scale, by rank and sequence
    ballots: dict[int, int] = field(default_factory=dict)  # on a shard, the sequence number of each rank's last Step
    prepared: Any = None  # the `PreparedStep` of `votes.py`
    attempts: int = 0  # at the step, that were prepared and then given up
    vote: int = 0  # of the step that was committed
    is_synced: bool = False
    is_void: bool = False


class Watcher(Protocol):
    async def before_change(self, rows: Array | None) -> None: ...


class Parameter:
    """Ops that read `value` share `value_lock`. Whoever uses the gradient holds `grad_lock`.

    A get or a save shares `snapshot_lock` instead, and is among the `watchers`. So a change of some rows need not
    wait for it, and one of all rows waits for `snapshot_lock`, where no lookup queues behind it.

    On a shard, `spec` and the arrays have only the rows that it holds of `whole_shape`.

    A parameter that has left the store may have lost its arrays, so whoever gets a lock checks `is_gone`.
    """

    def __init__(
        self,
        name: Name,
        value: DeviceArray,
        memory: Reservation,
        epoch: int,
        *,
        trainable: bool,
        whole_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.name, self.value, self.memory = name, value, memory
        self.spec, self.trainable = Spec(value.shape, value.dtype), trainable
        self.whole_shape: tuple[int, ...] = value.shape if whole_shape is None else whole_shape
        self.gradient = Gradient(memory) if trainable else None
        self.algorithm, self.steps = "", 0
        self.state: dict[str, DeviceArray] = {}
        self.initial_state = 0.0  # what new rows of it get
        self.state_floor = 0.0  # which its elements below it stand for, so that new state needs no filling
        self.value_history, self.state_history = History(new_revision()), History(NO_STATE)
        self.joins = Joins()
        self.snapshot_lock, self.value_lock, self.grad_lock = RWLock(tier=-1), RWLock(tier=0), RWLock(tier=1)
        self.watchers: list[Watcher] = []
        self.incarnation, self.round, self.last_round = secrets.randbits(64), Round(), Round(-1)
        self.lineage = secrets.randbits(64)  # unlike the incarnation, it outlasts a restart
        self.epoch = epoch  # of its last change, or 0 if it cannot change
        self.upload = 0  # the Put that made it or took it over
        self.take_overs = 0  # that wait for their commit
        self.distribution: Mapping[str, Any] | None = None  # if it was drawn
        self.saved_in: set[str] | None = None  # the checkpoints that hold its last step or write, if it has had one
        self.is_from_file = self.is_restored = self.is_gone = False
        self._described: tuple[Hashable, parameters_pb2.ParameterInfo] | None = None

    @property
    def trainers(self) -> set[int]:
        return self.round.clients or self.last_round.clients

    @property
    def revisions(self) -> tuple[int, int]:
        """Of its values and of its optimizer state."""
        return self.value_history.revision, self.state_history.revision

    @property
    def last_writes(self) -> tuple[bytes | None, bytes | None]:
        """Of its values and of its optimizer state. Unlike revisions, they are the same on all shards."""
        return self.value_history.last_write, self.state_history.last_write

    @property
    def has_gradient(self) -> bool:
        return bool(self.gradient and self.gradient.openings)

    @property
    def divisor(self) -> int:
        """Of the gradient, which is a sum over the ranks, for its mean."""
        return self.round.world_size - len(self.joins.ranks) * self.joins.divides_by_active_ranks

    def needed_bytes(self, state: Collection[str] | None = None, algorithm: str = "") -> int:
        """From the budget, with its own optimizer state or with these arrays of an algorithm's."""
        value = self.value
        if state is None:
            state, algorithm = self.state, self.algorithm
        state_bytes = len(state) * math.prod(state_shape(algorithm, value.shape)) * value.itemsize
        return int(OBJECT_BYTES + value.nbytes + state_bytes + (self.gradient.nbytes if self.gradient else 0))

    async def before_change(self, rows: Array | None) -> None:
        """Must precede any change of these rows of `value` or `state`, or with None of all, under `value_lock`.

        The ids are on the host, in any order, and may repeat. Without `watchers` there is no need to call it.
        """
        for watcher in list(self.watchers):
            await watcher.before_change(rows)

    def has_unsaved_training(self) -> bool:
        return self.saved_in == set()

    def start_next_round(self) -> None:
        if self.gradient:
            self.gradient.clear()
        self.joins.carry(self.round.writers)
        self.last_round, self.round = self.round, Round(self.round.number + 1)

    def drop_arrays(self) -> None:
        self.value, self.gradient, self.state = None, None, {}

    def describe(self, name: Name | None = None) -> parameters_pb2.ParameterInfo:
        """One from the server's files has a name in every run, and may have several."""
        return parameters_pb2.ParameterInfo(
            parameter={**(name or self.name)._asdict(), "epoch": self.epoch},
            dtype=dtype_code(self.spec.dtype),
            shape=self.whole_shape,
            trainable=self.trainable,
            incarnation=self.incarnation,
            lineage=self.lineage,
            round=self.round.number,
            steps=self.steps,
            algorithm=self.algorithm,
            bytes=max(0, self.memory.nbytes - OBJECT_BYTES),
            state_names=self.state,
            is_from_file=self.is_from_file,
            rejoins=self.joins.rejoins,
            vote=self.last_round.vote,
            last_writes=[xxh3_64_intdigest(each or b"") for each in writes] if any(writes := self.last_writes) else (),
        )

    def description(self) -> parameters_pb2.ParameterInfo:
        """As `describe`, but the next call changes it. A step mostly changes little, and making one takes long."""
        facts: tuple[Hashable, ...] = (
            self.whole_shape,
            self.epoch,
            self.incarnation,
            self.lineage,
            self.algorithm,
            self.joins.rejoins,
        )
        facts += self.memory.nbytes, self.last_writes, *self.state
        if not self._described or self._described[0] != facts:
            self._described = facts, self.describe()
        info = self._described[1]
        info.round, info.steps, info.vote = self.round.number, self.steps, self.last_round.vote
        return info

    def has_applied(self, ticket: pb.Ticket) -> bool:
        """Whether it is that of a write which has counted: in this round, or in one that its sequel has ended."""
        if not self.round.writes and ticket.round == self.round.number:
            return False
        its_round = self.round if ticket.round == self.round.number else self.last_round
        return (ticket.rank, ticket.sequence) in its_round.writes and (
            (ticket.incarnation, ticket.round, ticket.writer)
            == (self.incarnation, its_round.number, its_round.writers[ticket.rank])
        )

    def check(self, ticket: pb.Ticket) -> Gradient:
        """Raises unless the ticket is for this round, and its holder is the only one with its rank."""
        now, rank, size, writer = self.round, ticket.rank, ticket.world_size, ticket.writer
        if (  # the usual case at a glance, since a step may have dozens of tickets
            (ticket.incarnation, ticket.round, size, writer)
            == (self.incarnation, now.number, now.world_size or size, now.writers.get(rank, writer))
            and rank < size <= _MOST_RANKS
            and self.gradient
            and not (self.is_gone or self.joins.ranks)
        ):
            return self.gradient
        gradient = self.check_incarnation(ticket)
        if ticket.rank in self.joins.ranks and self.joins.admits(ticket):
            raise Conflict(f"rank {ticket.rank} has joined, so it cannot train {self.name} until it calls rejoin.")
        if ticket.round != now.number:
            raise Conflict(
                f"{self.name} is in round {now.number}, but the call is for round {ticket.round}. Does "
                "another job train it?"
            )
        self.check_job(ticket)
        return gradient

    def check_incarnation(self, ticket: pb.Ticket) -> Gradient:
        self.check_trainable()
        if not ticket.rank < ticket.world_size <= _MOST_RANKS:
            raise InvalidArgument(
                f"rank is {ticket.rank} and world_size {ticket.world_size}, but need rank < world_size "
                f"<= {_MOST_RANKS}."
            )
        if ticket.incarnation != self.incarnation or self.is_gone or self.gradient is None:
            raise Conflict(
                f"{self.name} is not the one that this job was training: the server has restarted, or it was "
                "replaced, loaded or taken over. Resume from a checkpoint."
            )
        return self.gradient

    def check_job(self, ticket: pb.Ticket) -> None:
        now = self.round
        is_same_rank = now.writers.get(ticket.rank, ticket.writer) == ticket.writer
        if not (is_same_rank and now.world_size in (0, ticket.world_size) and self.joins.admits(ticket)):
            raise Conflict(
                f"another job is training {self.name}. Give each job a run of its own, or if the other has "
                "ended in mid-step, put the parameter with exists='take_over'."
            )

    def check_trainable(self) -> None:
        if not self.trainable:
            raise InvalidArgument(f"{self.name} is frozen, so it takes no gradient. Put it as trainable.")

    def check_whole(self) -> None:
        if self.round.is_void:
            raise Conflict(f"a call failed while adding to the gradient of {self.name}. Skip this step.")

    def enrol(self, ticket: pb.Ticket) -> None:
        now = self.round
        now.writers[ticket.rank], now.world_size = ticket.writer, ticket.world_size
        if client := ticket.client:
            now.clients.add(client)
