"""What a call returns."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any


def _with_parts_joined(items: dict[str, Any]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name, item in items.items():
        whole, _, part = name.partition(".")
        if part:
            setattr(joined.setdefault(whole, SimpleNamespace()), part, item)
        else:
            joined[name] = item
    return joined


class Results[Item](Mapping[str, Item]):
    """A call's results by name, as attributes or as a mapping: `out.loss` is `out["loss"]`.

    A result that comes in parts has them as attributes, as in `grads.weight.indices`.
    """

    def __init__(self, items: dict[str, Item]) -> None:
        self.__dict__ = _with_parts_joined(items) if "." in "".join(items) else items

    def __getattr__(self, name: str) -> Item:
        raise AttributeError(f"there is no result {name!r}; the call gave {', '.join(self)}")

    def __getitem__(self, name: str) -> Item:
        item: Item = self.__dict__[name]
        return item

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __repr__(self) -> str:
        return f"Results({', '.join(f'{name}={item!r}' for name, item in self.items())})"
