"""The optimizers: PyTorch's options and formulas, as coefficients for one kernel."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from lossd.protos import parameters_pb2 as messages
from lossd.protos.attributes import decode_attributes
from lossd.protos.errors import InvalidArgument, quoted
from lossd.server.kernels import Update
from lossd.server.ops.core.attributes import FLAG, NOT_NEGATIVE, Attribute, Attributes, check_attributes, number


class Step(NamedTuple):
    update: Update
    state: dict[str, str]  # the kernel's name for each array, and PyTorch's
    is_local: bool  # whether rows without a gradient stay as they are
    initial: float = 0.0  # of a new array of state
    is_by_row: bool = False  # whether its state has one number for each row


def _sgd(options: Attributes, step: int) -> Step:
    momentum, decay = options["momentum"], options["weight_decay"]
    update = Update(options["lr"], decay=decay, first_keep=momentum, first_gain=1 - options["dampening"] * (step > 1))
    if options["nesterov"]:
        update = update._replace(of_grad=1.0, of_first=momentum)
    return Step(update, {"first": "momentum_buffer"} if momentum else {}, is_local=not momentum and not decay)


def _moments(options: Attributes, step: int) -> Update:
    first, second = options["beta1"], options["beta2"]
    return Update(
        rate=options["lr"] / (1 - first**step),
        first_keep=first,
        first_gain=1 - first,
        second_keep=second,
        second_gain=1 - second,
        root_scale=1 / math.sqrt(1 - second**step),
        eps=options["eps"],
    )


_MOMENTS = {"first": "exp_avg", "second": "exp_avg_sq"}


def _adam(options: Attributes, step: int) -> Step:
    update, decay = _moments(options, step), options["weight_decay"]
    if options.get("decoupled_weight_decay", True):
        update = update._replace(shrink=1 - options["lr"] * decay)
    else:
        update = update._replace(decay=decay)
    return Step(update, _MOMENTS | ({"highest": "max_exp_avg_sq"} if options["amsgrad"] else {}), is_local=False)


def _sparse_adam(options: Attributes, step: int) -> Step:
    update = _moments(options, step)  # but here eps is added before the correction for bias
    return Step(update._replace(eps=update.eps * update.root_scale), _MOMENTS, is_local=True)


def _adagrad(options: Attributes, step: int) -> Step:
    decay = options["weight_decay"]
    update = Update(options["lr"] / (1 + (step - 1) * options["lr_decay"]), decay=decay, eps=options["eps"])
    return Step(update, {"second": "sum"}, is_local=not decay, initial=options["initial_accumulator_value"])


def _rowwise_adagrad(options: Attributes, step: int) -> Step:
    update = Update(options["lr"], shrink=1 - options["lr"] * options["weight_decay"], eps=options["eps"])
    return Step(update, {"second": "sum"}, is_local=True, is_by_row=True)


_BETA = number("a number from 0 to below 1", lambda beta: 0 <= beta < 1)


def _options(**defaults: float) -> tuple[Attribute, ...]:
    return tuple(
        Attribute(name, "", FLAG if isinstance(default, bool) else _BETA if "beta" in name else NOT_NEGATIVE, default)
        for name, default in (defaults | {"maximize": False}).items()
    )


_ADAM = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_ALGORITHMS: dict[str, tuple[Callable[[Attributes, int], Step], tuple[Attribute, ...]]] = {
    "sgd": (_sgd, _options(lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False)),
    "adam": (_adam, _options(**_ADAM, weight_decay=0, amsgrad=False, decoupled_weight_decay=False)),
    "adamw": (_adam, _options(**_ADAM, weight_decay=0.01, amsgrad=False)),
    "adagrad": (_adagrad, _options(lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10)),
    "sparseadam": (_sparse_adam, _options(**_ADAM)),
    "rowwiseadagrad": (_rowwise_adagrad, _options(lr=0.01, weight_decay=0, eps=1e-8)),
}


def checked_algorithm(name: str) -> str:
    if (algorithm := name.lower().replace("_", "")) not in _ALGORITHMS:
        raise InvalidArgument(f"the optimizer is {quoted(name)}, but must be one of {', '.join(_ALGORITHMS)}.")
    return algorithm


def state_shape(algorithm: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of each array of state, for a parameter of this shape."""
    return shape[:1] if algorithm == "rowwiseadagrad" else shape


def check_state_names(algorithm: str, names: Collection[str]) -> None:
    """Raises unless steps could have left these arrays."""
    make, attributes = _ALGORITHMS[algorithm]
    defaults = {each.name: each.default for each in attributes}
    least, most = (list(make(defaults | more, 1).state.values()) for more in ({}, {"momentum": 1, "amsgrad": True}))
    if not set(least) <= set(names) <= set(most):
        expected = f"{least}" if least == most else f"{least} or {most}"
        raise InvalidArgument(f"the state of {algorithm} has the arrays {expected}; got {quoted(list(names))}.")


@dataclass(frozen=True)
class Rule:
    algorithm: str
    options: Attributes
    scale: float
    restart: bool
    zero_if_missing: bool
    _last: dict[tuple[int, int, float], Step] = field(default_factory=dict, compare=False)  # which most tables share

    @staticmethod
    def of(message: messages.Rule) -> "Rule":
        return _decoded(message.SerializeToString(deterministic=True))

    @classmethod
    def checked(cls, message: messages.Rule) -> "Rule":
        algorithm = checked_algorithm(message.algorithm)
        problems: list[str] = []
        options = check_attributes(_ALGORITHMS[algorithm][1], decode_attributes(message.options), problems)
        scale = message.scale if message.HasField("scale") else 1.0
        if options.get("nesterov") and (options.get("dampening") or not options.get("momentum")):
            problems.append("nesterov needs a momentum and no dampening.")
        if not math.isfinite(scale):
            problems.append(f"scale is {scale}, but must be finite. To drop the gradient, skip the step.")
        if problems:
            raise InvalidArgument(f"{algorithm}: " + "\n".join(problems))
        return cls(algorithm, options, scale, message.restart, message.zero_if_missing)

    def step(self, number: int, divisor: int, floor: float = 0.0) -> Step:
        """Steps count from 1. The gradient is a sum over the ranks, of which the step takes the mean."""
        if not (step := self._last.get(key := (number, divisor, floor))):
            step = _ALGORITHMS[self.algorithm][0](self.options, number)
            scale = (-self.scale if self.options["maximize"] else self.scale) / divisor
            self._last.clear()
            self._last[key] = step = step._replace(update=step.update._replace(scale=scale, second_floor=floor))
        return step

    @functools.cached_property
    def state_names(self) -> dict[str, None]:
        return dict.fromkeys(self.step(1, 1).state.values())

    @functools.cached_property
    def is_local(self) -> bool:
        return self.step(1, 1).is_local

    @functools.cached_property
    def initial(self) -> float:
        return self.step(1, 1).initial

    def agrees(self, other: "Rule") -> bool:
        """Ranks may round their gradients' norm differently, and so their scale."""
        if self is other:
            return True
        mine, theirs = ((each.algorithm, each.options, each.restart) for each in (self, other))
        return mine == theirs and _is_same_factor(self.scale, other.scale)


@functools.lru_cache(maxsize=64)
def _decoded(encoded: bytes) -> Rule:
    """Most parameters of a step have one rule."""
    return Rule.checked(messages.Rule.FromString(encoded))


class Scaling(NamedTuple):
    """Turns a gradient's mean g into clamp(factor·g, low, high)."""

    factor: float
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of(cls, factor: float, bounds: messages.ScaleRequest.Bounds | None) -> "Scaling":
        if bounds is None:
            return cls(factor)
        if not bounds.low <= 0 <= bounds.high:
            raise InvalidArgument(f"the bounds are ({bounds.low}, {bounds.high}), but need low <= 0 <= high.")
        return cls(factor, bounds.low, bounds.high)

    def agrees(self, other: "Scaling") -> bool:
        return all(map(_is_same_factor, self, other))


def _is_same_factor(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4) or (math.isnan(one) and math.isnan(other))
