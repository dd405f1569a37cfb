"""The settings of a `remote.Optimizer`'s remote groups, and how they follow those of its local optimizer."""

from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.optim import Optimizer

from lossd.protos.errors import InvalidArgument

from .algorithms import ALGORITHMS, Group, defaults_of, named_algorithm, settings_of


class RemoteGroup(NamedTuple):
    settings: Group  # as in `param_groups`
    followed: Group  # those that follow the local optimizer's first group, as they last were

    @classmethod
    def of(cls, own: Group, local: Optimizer | None, defaults: Group, others: list[Group]) -> Self:
        """`own` are the settings that it was given, and `defaults` and `others` those of its optimizer so far."""
        algorithm = named_algorithm(own.pop("algorithm", type(local) if local else "an unnamed algorithm"))
        kind = ALGORITHMS[algorithm]
        if unknown := own.keys() - defaults_of(algorithm).keys() - {"name", "initial_lr"}:
            raise InvalidArgument(f"{kind.__name__} has no setting {sorted(unknown)[0]!r}.")
        inherited, changing = _inheritance(local) if local and type(local) is kind else ({}, set())
        tensors = {id(value) for group in others for value in group.values() if isinstance(value, Tensor)}
        shared = {name: value for name, value in own.items() if id(value) in tensors}
        settings = _by_value(defaults | defaults_of(algorithm) | inherited) | own | _by_value(shared)
        first = local.param_groups[0] if local else {}
        changing = changing - own.keys() | {name for name, value in shared.items() if value is first.get(name)}
        followed = {name: settings[name] for name in changing.intersection(settings_of(algorithm))}
        return cls(settings | {"algorithm": algorithm}, followed)

    def follow(self, first: Group) -> None:
        """Take over changes to the first local group, as by its scheduler, until the setting is changed here."""
        for name, last in list(self.followed.items()):
            if "initial_lr" in self.settings or self.settings[name] != last:
                del self.followed[name]
            else:
                self.settings[name] = self.followed[name] = _plain(first[name])

    def load(self, settings: Group, followed: Group) -> None:
        self.settings.update(_by_value(settings))
        self.followed.clear()
        self.followed.update(_by_value(followed))


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if type(value) is tuple else value.item() if isinstance(value, Tensor) else value


def _by_value(settings: Group) -> Group:
    """Schedulers change a tensor in place, so two groups that shared one would each change it."""
    return {name: _plain(value) for name, value in settings.items()}


def _inheritance(local: Optimizer) -> tuple[Group, set[str]]:
    """The local optimizer's settings, and those of them that its first group stands for."""
    defaults, (first, *others) = local.defaults, local.param_groups
    at_start = first | {"lr": first.get("initial_lr", first["lr"])}
    shown = {name for name in defaults if not others or at_start[name] == defaults[name]}
    return defaults | {name: first[name] for name in shown}, shown
