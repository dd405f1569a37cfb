"""What a state dict holds in place of a large parameter or its optimizer state: the name of a server's checkpoint."""

import json
from typing import NamedTuple

import torch
from torch import Tensor

from .parameter import Parameter
from .proxy import Proxy

_START, _LENGTH = b"lossd checkpoint ", 4096


class Reference(NamedTuple):
    run: str
    checkpoint: str  # empty where there was nothing to save
    name: str

    @classmethod
    def saving(cls, parameter: Parameter) -> "Reference":
        """One checkpoint holds all of the client's parameters, so that each state dict of a step names the same."""
        client = parameter.client
        if parameter.handle.is_from_file:
            return cls.empty(parameter)
        present = client.list_parameters()
        others = {link.name: link.handle for link in parameter.link.others() if link.name in present}
        handles = others | {parameter.name: parameter.handle}
        return cls(
            client.run, client.save_once([each for each in handles.values() if not each.is_from_file]), parameter.name
        )

    @classmethod
    def empty(cls, parameter: Parameter) -> "Reference":
        return cls(parameter.client.run, "", parameter.name)

    @classmethod
    def inside(cls, value: object) -> "Reference | None":
        """Whichever type the tensor has been cast to."""
        if not isinstance(value, Tensor) or isinstance(value, Proxy) or value.shape != (_LENGTH,) or value.is_meta:
            return None
        text = bytes(value.to(torch.uint8).tolist())
        return cls(**json.loads(text.removeprefix(_START))) if text.startswith(_START) else None

    def as_tensor(self) -> Tensor:
        """Of one size, since safetensors holds only tensors and `torch.distributed.checkpoint` loads them in place."""
        text = _START + json.dumps(self._asdict(), ensure_ascii=False).encode()
        return torch.tensor(list(text.ljust(_LENGTH)), dtype=torch.uint8, device="cpu")

    def restore(self, parameter: Parameter, part: str) -> None:
        parameter.client.restore(parameter.handle, self.checkpoint, part, name=self.name, from_run=self.run)


def is_saved_by_reference(parameter: Parameter) -> bool:
    return parameter.is_saved_on_server or not parameter.is_small()
