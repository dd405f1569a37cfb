"""One step of remote and local parameters: both halves are taken, or neither."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from lossd.client._concurrency.signals import BrokenOff, breaking_off, uninterrupted
from lossd.client._training import WRITE_GRACE_SECONDS
from lossd.client.torch._internals import version
from lossd.protos.errors import Conflict, InvalidArgument, LossdError, Unavailable

from .algorithms import Group
from .gradient import Gradient, State, send_clamps
from .parameter import Parameter

OTHER_RANKS = object()  # as `stepped_by`: they have stepped it while this one had joined


def is_stepped_by(parameter: Parameter, optimizer: Optimizer) -> bool:
    """Whether the server's optimizer state is this optimizer's."""
    last = parameter.stepping.stepped_by
    return last is OTHER_RANKS or (isinstance(last, weakref.ref) and last() is optimizer)


def finish_open_steps(parameters: Iterable[Parameter]) -> bool:
    """If the server has taken a step that raised, take its local half. Tells whether that was so."""
    steps = {step for each in parameters if (step := each.stepping.open_step)}
    return sum(step.settle() for step in steps) > 0


class Step:
    """The remote half comes first, so that if it is refused nothing has changed. Ctrl-C waits for both.

    `rules` are as for `Client.step`, and `scale` multiplies the remote gradients. `finish` takes the local half, from
    the gradients of `local`. If the remote half gets no answer, the next use of one of its parameters settles it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        rules: Mapping[Parameter, Group],
        scale: float,
        local: Iterable[Tensor],
        finish: Callable[[], None],
    ) -> None:
        self._optimizer, self._finish = weakref.ref(optimizer), finish
        self._local = [(each, grad, 0 if grad is None else version(grad)) for each in local for grad in [each.grad]]
        self._is_open = self._is_taken = False
        gradients = {each: each.grad for each in rules}
        for parameter, gradient in gradients.items():
            parameter.catch_up()
            if gradient is not None:
                gradient.check_kept()
            if parameter.stepping.copies and parameter.stepping.copies.forget_edited():
                raise Conflict(
                    f"a state dict's entry for the optimizer state of {parameter.label} was changed in place, but "
                    "that cannot reach the server. Use load_state_dict."
                )
        # Other ranks may have a gradient where this one has none, and all must name the same parameters.
        self._remote = [
            each
            for each, gradient in gradients.items()
            if gradient is not None
            or rules[each].get("restart")
            or (each.handle.world_size > 1 and each.link.trainable)
        ]
        if len({each.client for each in self._remote}) > 1:
            raise InvalidArgument("the optimizer has remote parameters of several clients. Give each client's its own.")
        send_clamps(gradient for gradient in gradients.values() if gradient is not None)
        self._rules = {each.handle: _with_gradient(rules[each], gradients[each], scale) for each in self._remote}

    def take(self) -> None:
        # A signal's handler may save a checkpoint, so it runs between two attempts rather than in the middle of one.
        started = time.monotonic()
        while not self._attempt(time.monotonic() - started):
            continue

    def settle(self) -> bool:
        """Tells whether it was taken."""
        with uninterrupted(WRITE_GRACE_SECONDS):
            if self._is_open:
                is_taken = self._remote[0].client.settle(self._rules)
                if self._is_open:  # or a signal's handler has settled it meanwhile
                    self._set_open(False)
                    if is_taken:
                        self._follow()
        return self._is_taken

    def _attempt(self, seconds_spent: float) -> bool:
        """Tells whether the step was taken, which only BrokenOff can prevent without an error."""
        with uninterrupted(WRITE_GRACE_SECONDS):
            self._set_open(True)
            try:
                if self._remote:
                    client = self._remote[0].client
                    with breaking_off():
                        client.step(self._rules, timeout=max(0, client.timeout - seconds_spent))
            except BrokenOff:
                return self.settle()
            except BaseException as error:
                with contextlib.suppress(LossdError):  # then the next use of a parameter finds out
                    if not isinstance(error, Unavailable) and self.settle() and isinstance(error, LossdError):
                        return True
                raise
            if self._is_open:  # or a handler has settled it
                self._set_open(False)
                self._end_round()
                self._finish()
        return True

    def _set_open(self, is_open: bool) -> None:
        self._is_open = is_open
        for parameter in self._remote:
            parameter.stepping.open_step = self if is_open else None

    def _end_round(self) -> None:
        self._is_taken = True
        for parameter in self._remote:
            parameter.spend_gradient()
            parameter.link.revision += 1
            parameter.stepping.stepped_by = self._optimizer

    def _follow(self) -> None:
        """The local half comes late, perhaps after `zero_grad`, so it borrows the step's own gradients."""
        self._end_round()
        if any(grad is not None and version(grad) != changes for _, grad, changes in self._local):
            raise Conflict(
                "the server has taken the step that raised, but the local gradients have changed since, so the local "
                "parameters cannot follow. Resume from a checkpoint."
            )
        with contextlib.ExitStack() as afterwards:
            for tensor, grad, _ in self._local:
                afterwards.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = grad
            self._finish()


def _with_gradient(rule: Group, gradient: Gradient | None, scale: float) -> Group:
    """Parameters of one group share their rule where they can."""
    if gradient is not None and gradient.state is State.ZERO:
        rule = rule | {"zero_if_missing": True}
    scale *= 1 if gradient is None else gradient.factor
    return rule if scale == 1 else rule | {"scale": scale}
