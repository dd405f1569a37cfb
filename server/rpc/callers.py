"""Tells callers apart, for the log and for their quotas of memory."""

import re
from typing import NamedTuple

from lossd.protos.addresses import CALLER

from .reporting import Context


class Caller(NamedTuple):
    name: str | None  # its own choice, which the SDK makes at random for each client
    peer: str

    @classmethod
    def of(cls, context: Context) -> "Caller":
        name = next((str(value) for key, value in context.invocation_metadata() or () if key == CALLER), "")
        return cls(name if re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) else None, context.peer())
