"""What a call returns."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Results(Mapping[str, Item], Generic[Item]):
    """A call's results by name, as attributes or as a mapping: `out.loss` is `out["loss"]`."""

    def __init__(self, items: dict[str, Item]) -> None:
        self.__dict__ = items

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
