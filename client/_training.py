"""The calls that train resident parameters."""

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.attributes import encode_attributes
from lossd.protos.errors import Conflict, DeadlineExceeded, InvalidArgument, LossdError, NotFound, TooLarge, quoted

from ._background import wait_for_background_calls
from ._backward import Backward, backward_of
from ._calls import Names, Tensor, op_request
from ._checks import checked_flag, checked_number
from ._concurrency.signals import uninterrupted
from ._handles import Handle, Handles, listed
from ._headers import names, plain_attributes, with_tickets
from ._job import OpenStep
from ._session import Session
from ._transports.base import Distance

type Ruled = Handles | Mapping[Handle, Mapping[str, Any]]

WRITE_GRACE_SECONDS = 2.0  # for which Ctrl-C lets a write finish

_DEAR_COPY_BYTES = 1024**2  # which take longer to copy than a call in process does
_REFUSALS = InvalidArgument, TooLarge, Conflict, NotFound  # after which nothing has changed


class TrainingCalls:
    _session: Session

    def accumulate(
        self,
        op: str,
        grad_output: Tensor,
        /,
        *,
        gradients: Names | Handles = (),
        defer: bool = False,
        timeout: float | None = None,
        **arguments: Any,
    ) -> None:
        """As `backward`, but the gradients are added to those of trainable parameters, exactly once.

        `gradients` names the inputs to add to: by default all that are trainable. For "embedding_bags" the arguments
        are those of `embedding_bags`, and `gradients` lists handles.

        With `defer`, a lookup's backward pass may be copied and held back. Those that are held share one call, which
        travels with the next `sync`, `scale` or `step` of their tables, and whose failure that raises.
        """
        session, timeout, defer = self._session, self._session.seconds(timeout), checked_flag("defer", defer)
        if backward := backward_of(op, grad_output, gradients, arguments, session.transport, defer=defer):
            if defer and self._hold(backward, timeout):
                return
            backward = backward.for_network(session.transport) or backward
            request, handles = backward.request(session.transport), backward.handles
        else:
            trainable = {name: each for name, each in arguments.items() if isinstance(each, Handle) and each.trainable}
            wanted = list(names(gradients) or trainable)  # type: ignore[arg-type]
            if not wanted or not trainable.keys() >= set(wanted):
                raise InvalidArgument(
                    f"accumulate adds to handles that were put as trainable, of which the call has {list(trainable)}; "
                    f"it was asked for {wanted}."
                )
            handles = list(dict.fromkeys(trainable[name] for name in wanted))
            arguments["grad_output"] = grad_output
            request = op_request(session, pb.METHOD_BACKWARD, op, arguments, wanted, timeout)
        with uninterrupted(WRITE_GRACE_SECONDS), self._writing(handles, timeout) as tickets:
            session.transport.compute(with_tickets(request, tickets), timeout)

    def _hold(self, backward: Backward, timeout: float) -> bool:
        """False for one that had better go now: because that costs less, or so that its error comes now."""
        session, handles = self._session, backward.handles
        is_dear = session.transport.distance is Distance.PROCESS and backward.upstream.nbytes >= _DEAR_COPY_BYTES
        # A maximum's gradient depends on the table, and the server lets other ranks write that until it has the pass.
        if is_dear or not backward.is_valid() or ("max" in backward.bags.modes and handles[0].world_size > 1):
            return False
        with uninterrupted(WRITE_GRACE_SECONDS):
            self._catch_up(handles, timeout)
            if any(each.is_in_doubt or each.may_be_synced for each in handles):
                return False
            if not (is_held := session.job.held.add(backward, session.transport)):
                session.send_held(handles, timeout)
        return is_held

    def sync(self, parameters: Handles, *, maximum: bool = False, timeout: float | None = None) -> list[float]:
        """Wait for every rank, and give each mean gradient's squared norm, or with `maximum` its largest magnitude.

        Either is inf or NaN unless all of the gradient is finite.
        """
        maximum = checked_flag("maximum", maximum)
        request = messages.SyncRequest(tickets=self._tickets(handles := listed(parameters), timeout), maximum=maximum)
        with uninterrupted(WRITE_GRACE_SECONDS):
            for handle in handles:
                handle.may_be_synced = True
            reply = self._session.ask_after_held(handles, "Sync", request, timeout)
        return list(reply.maxima if maximum else reply.squared_norms)

    def scale(
        self,
        factors: Mapping[Handle, float],
        *,
        bounds: Mapping[Handle, tuple[float, float]] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Wait for every rank, and multiply each gradient by its factor. It can then be added to, even after `sync`.

        With `bounds` of (low, high), where low <= 0 <= high, the mean gradient is then clamped to them.
        """
        bounds = {} if bounds is None else bounds
        if not isinstance(factors, Mapping) or not isinstance(bounds, Mapping):
            raise InvalidArgument(f"factors and bounds must map handles; got {quoted(factors)} and {quoted(bounds)}.")
        handles, timeout = listed({**factors, **bounds}), self._session.seconds(timeout)
        request = messages.ScaleRequest(
            factors=[checked_number("a factor", factors.get(each, 1)) for each in handles],
            bounds=[_bounds(bounds.get(each, (-math.inf, math.inf))) for each in handles if bounds],
        )
        with uninterrupted(WRITE_GRACE_SECONDS), self._writing(handles, timeout, is_whole=True) as tickets:
            request.tickets.extend(tickets)
            self._session.ask_after_held(handles, "Scale", request, timeout)
            for handle in handles:
                handle.may_be_synced = False

    def reserve(
        self, /, parameters: Ruled, algorithm: str | None = None, *, timeout: float | None = None, **options: Any
    ) -> None:
        """Set memory aside for the optimizer state of such a `step`, or raise TooLarge now and not at that step."""
        rules = _rules(parameters, algorithm, options)
        request = messages.ReserveRequest(parameters=map(self._session.name, rules), rules=rules.values())
        self._session.ask("Reserve", request, timeout)

    def step(
        self, /, parameters: Ruled, algorithm: str | None = None, *, timeout: float | None = None, **options: Any
    ) -> None:
        """Wait for every rank, update the parameters by the mean of the ranks' gradients, and clear those.

        `algorithm` is "sgd", "adam", "adamw", "adagrad" or "sparse_adam", and `options` are PyTorch's for it; or
        "rowwise_adagrad", with `lr`, `eps` and `weight_decay`. Beside
        them, `scale` multiplies the gradient first, `restart=True` drops the optimizer's state, and
        `zero_if_missing=True` steps a parameter that got no gradient as if it were 0. A mapping gives each parameter
        an algorithm or options of its own.

        If it gets no answer, call it again or call `settle`. Either way the step is taken at most once.
        """
        rules = _rules(parameters, algorithm, options)
        self._decide(list(rules), rules, timeout)

    def skip(self, parameters: Handles, *, timeout: float | None = None) -> None:
        """Wait for every rank, and clear the gradients without a step."""
        handles = listed(parameters)
        if others := self._session.job.held.sent_with(handles):
            with contextlib.suppress(LossdError):  # which leaves their gradients in doubt
                self._session.send_held(others, timeout)
        self._decide(handles, {}, timeout)

    def settle(self, parameters: Handles, *, timeout: float | None = None) -> bool:
        """Whether a `step` or `skip` that has just raised was taken all the same. If not, it never will be."""
        handles = listed(parameters)
        with uninterrupted(WRITE_GRACE_SECONDS):
            return bool(self._catch_up(handles, timeout))

    def join(
        self, parameters: Handles, *, divide_by_initial_world_size: bool = True, timeout: float | None = None
    ) -> None:
        """Say that this rank has run out of batches. Until `rejoin`, the others' calls do not wait for it.

        A gradient's mean stays that over all ranks, or with False is that over those which have not joined.
        """
        handles, by_all = listed(parameters), checked_flag("divide_by_initial_world_size", divide_by_initial_world_size)
        tickets = self._tickets(handles, timeout)
        rejoins = [each.rejoins for each in handles]
        request = messages.JoinRequest(tickets=tickets, rejoins=rejoins, divide_by_active_ranks=not by_all)
        with uninterrupted(WRITE_GRACE_SECONDS):
            self._session.send_held(handles, timeout)
            self._session.ask("Join", request, timeout)

    def rejoin(self, parameters: Handles, *, timeout: float | None = None) -> None:
        """Train together again. Every rank calls it once all have run out of batches, and it waits for none."""
        handles = listed(parameters)
        tickets = self._tickets(handles, timeout, to_drop=True)
        request = messages.RejoinRequest(tickets=tickets, rejoins=[each.rejoins for each in handles])
        with uninterrupted(WRITE_GRACE_SECONDS):
            for handle, info in zip(handles, self._session.ask("Rejoin", request, timeout).parameters, strict=True):
                handle.rejoin(info)
                self._session.job.changed(info)

    def _catch_up(self, handles: list[Handle], timeout: float | None) -> list[Handle]:
        """Wait for the earlier calls on these handles. Returns those that a call which raised has stepped."""
        wait_for_background_calls(handles)
        self._session.settle(handles, timeout)
        stepped = [handle for handle in handles if handle.has_unreported_step]
        for handle in stepped:
            handle.has_unreported_step = False
        return stepped

    def _tickets(self, handles: list[Handle], timeout: float | None, *, to_drop: bool = False) -> list[pb.Ticket]:
        with uninterrupted():
            self._catch_up(handles, timeout)
            self._session.heartbeat.start()
        return self._session.tickets(handles, to_drop=to_drop)

    @contextlib.contextmanager
    def _writing(
        self, handles: list[Handle], timeout: float | None, *, is_whole: bool = False
    ) -> Iterator[list[pb.Ticket]]:
        """For a call that changes gradients. Without an answer, nobody knows what they hold.

        One that `is_whole` is not cut short by its deadline once it has begun.
        """
        tickets = self._tickets(handles, timeout)
        try:
            yield tickets
        except BaseException as error:
            is_refused = isinstance(error, _REFUSALS) or (is_whole and _gave_up_waiting(error))
            if not is_refused or (isinstance(error, LossdError) and error.is_partial):
                for handle in handles:
                    handle.is_in_doubt = True
            raise

    def _decide(self, handles: list[Handle], rules: Mapping[Handle, messages.Rule], timeout: float | None) -> None:
        with uninterrupted(WRITE_GRACE_SECONDS):
            stepped = self._catch_up(handles, timeout)  # for which this is that call again
            others = [each for each in handles if each not in stepped] if stepped else handles
            if others or not stepped:
                self._send_decision(others, rules, timeout)
            for handle in handles:  # until this returns, which a signal's handler may yet prevent
                handle.has_unreported_step = True
        for handle in handles:
            handle.has_unreported_step = False

    def _send_decision(
        self, handles: list[Handle], rules: Mapping[Handle, messages.Rule], timeout: float | None
    ) -> None:
        job, step = self._session.job, OpenStep(handles, self._tickets(handles, timeout, to_drop=not rules), not rules)
        chosen = [rules[each] for each in handles if rules]
        request = messages.StepRequest(
            tickets=step.tickets, rules=chosen if len(set(map(id, chosen))) > 1 else chosen[:1]
        )
        job.open(step)
        try:
            job.close(step, self._session.ask_after_held(handles if rules else (), "Step", request, timeout).parameters)
        except LossdError as error:
            # A backward pass that was sent again may be what failed, after the step of an earlier attempt.
            is_alone = not rules or {each.key for each in handles}.isdisjoint(each.key for each in job.held.handles())
            if is_alone and not error.is_partial and (isinstance(error, _REFUSALS) or _gave_up_waiting(error)):
                job.close(step)
            raise


def _gave_up_waiting(error: BaseException) -> bool:
    """Whether the server has answered that the call's time ran out before it began."""
    return isinstance(error, DeadlineExceeded) and bool(error.request_id)


def _bounds(pair: Any) -> messages.ScaleRequest.Bounds:
    try:
        low, high = pair
    except (TypeError, ValueError):
        raise InvalidArgument(f"bounds must be pairs of numbers; got {quoted(pair)}.") from None
    return messages.ScaleRequest.Bounds(low=checked_number("a bound", low), high=checked_number("a bound", high))


def _rules(parameters: Ruled, algorithm: str | None, options: Mapping[str, Any]) -> dict[Handle, messages.Rule]:
    if not isinstance(parameters, Mapping):
        return dict.fromkeys(listed(parameters), _rule(**{"algorithm": algorithm, **options}))
    rules: dict[Handle, messages.Rule] = {}
    last: tuple[Mapping[str, Any], messages.Rule] | None = None
    for handle, own in zip(listed(parameters), parameters.values(), strict=True):
        if last is None or not _has_the_same_items(own, last[0]):
            if not isinstance(own, Mapping):
                raise InvalidArgument("each parameter's own options must be a mapping, such as {'algorithm': 'adam'}.")
            last = own, _rule(**{"algorithm": algorithm, **options, **own})
        rules[handle] = last[1]
    return rules


def _has_the_same_items(one: Any, other: Mapping[str, Any]) -> bool:
    """By identity, as the options of one group have. Values such as tensors cannot be compared."""
    return one is other or (
        type(one) is dict and list(one) == list(other) and all(map(operator.is_, one.values(), other.values()))
    )


def _rule(
    algorithm: object,
    scale: float | None = None,
    restart: bool = False,
    zero_if_missing: bool = False,
    betas: Any = None,
    **options: Any,
) -> messages.Rule:
    if betas is not None:
        try:
            options["beta1"], options["beta2"] = betas
        except (TypeError, ValueError):
            raise InvalidArgument(f"betas must be a pair of numbers; got {quoted(betas)}.") from None
    # As in PyTorch, a tensor of any shape will do for a number if it has one element.
    options |= {name: each.item() for name, each in options.items() if math.prod(getattr(each, "shape", [0])) == 1}
    return messages.Rule(
        algorithm=str(getattr(algorithm, "__name__", algorithm)),
        options=encode_attributes(plain_attributes(options)),
        scale=None if scale is None else checked_number("scale", scale),
        restart=checked_flag("restart", restart),
        zero_if_missing=checked_flag("zero_if_missing", zero_if_missing),
    )
