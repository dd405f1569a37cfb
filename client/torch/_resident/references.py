"""What a state dict holds in place of a large parameter or its optimizer state: the name of a server's checkpoint."""

import json
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from lossd.protos.errors import InvalidArgument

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
        others = {link.name: link.handle for link in parameter.link.of_same_client() if link.name in present}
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
        if not text.startswith(_START):
            return None
        checksum, _, fields = text.removeprefix(_START).rstrip().partition(b" ")
        if checksum != xxh3_64_hexdigest(fields).encode():
            raise InvalidArgument(
                "an entry of the state dict named a checkpoint on a lossd server, and has been changed, as by "
                "averaging. To compute with its values, use `lossd checkpoints export`."
            )
        return cls(**json.loads(fields))

    def as_tensor(self) -> Tensor:
        """Of one size, since safetensors holds only tensors and `torch.distributed.checkpoint` loads them in place."""
        fields = json.dumps(self._asdict(), ensure_ascii=False).encode()
        text = _START + xxh3_64_hexdigest(fields).encode() + b" " + fields
        return torch.tensor(list(text.ljust(_LENGTH)), dtype=torch.uint8, device="cpu")

    def restore(self, parameter: Parameter, part: str) -> None:
        parameter.client.restore(parameter.handle, self.checkpoint, part, name=self.name, from_run=self.run)


def is_saved_by_reference(parameter: Parameter) -> bool:
    return parameter.is_saved_on_server or not parameter.may_be_copied()
