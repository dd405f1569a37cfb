"""A parameter that is given to a `remote.Optimizer` is that one's alone, whichever others have it too."""

import weakref
from dataclasses import dataclass

from torch.optim import Optimizer

from lossd.protos.errors import Conflict

from .parameter import Parameter
from .view import View


@dataclass
class Claim:
    optimizer: weakref.ref[Optimizer]
    calls: int = 0  # of its `step`


# What each optimizer has given up, and the claim's count of calls at that optimizer's last step.
_given_up: weakref.WeakKeyDictionary[Optimizer, dict[Parameter, int | None]] = weakref.WeakKeyDictionary()


def give_up_claimed(optimizer: Optimizer) -> list[Parameter]:
    """Take claimed parameters out of its groups, so that it neither steps nor zeroes them. Returns those that stay."""
    kept = []
    for group in optimizer.param_groups:
        for index, each in reversed([pair for pair in enumerate(group["params"]) if isinstance(pair[1], View)]):
            if each is not each.parameter:
                each.refuse("an optimizer, which needs the parameter itself,")
            if each.stepping.claim and each.stepping.claim.optimizer():
                for name in group.keys() & {"params", "param_names"}:
                    del group[name][index]
                optimizer.state.pop(each, None)
                _given_up.setdefault(optimizer, {})[each] = None
            else:
                kept.append(each)
    return kept


def check_claimants_step(optimizer: Optimizer) -> None:
    """An optimizer that was forgotten must not keep a parameter from training."""
    for parameter, calls in (given_up := _given_up.get(optimizer, {})).items():
        if parameter.stepping.claim.calls == calls and parameter.grad is not None:
            raise Conflict(
                f"{parameter.label} is both in this {type(optimizer).__name__} and in a remote.Optimizer that has not "
                "stepped since this one did. Leave it out of this one, or delete the other and make this one again."
            )
        given_up[parameter] = parameter.stepping.claim.calls
