"""Tells callers apart, for the log and for their quotas of memory, and checks which shard they expect."""

import re
from typing import NamedTuple

from lossd.protos.addresses import CALLER
from lossd.protos.errors import Conflict, quoted
from lossd.protos.shards import SHARD_KEY, WHOLE, Shard

from .reporting import Context

_WITHOUT_ROWS = frozenset(["ListOps", "InferShape", "List", "ListCheckpoints"])  # which any caller may ask a shard


def _metadata(context: Context, wanted: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == wanted), "")


def check_shard(shard: Shard, rpc: str, context: Context) -> None:
    """A caller that takes the server for another shard would read and train the wrong rows."""
    expected = _metadata(context, SHARD_KEY)
    if expected == str(shard) or (not expected and (shard == WHOLE or rpc in _WITHOUT_ROWS)):
        return
    if not expected:
        raise Conflict(
            f"this server is shard {shard}, and holds only some rows. Connect to all {shard.count} shards, with "
            "connect(shards=[...]) or LOSSD_SHARDS."
        )
    actual = "was started without --shard" if shard == WHOLE else f"is shard {shard}"
    raise Conflict(
        f"the client's list has this server as shard {quoted(expected)}, but it {actual}. List every shard once, in "
        "the order of their indices."
    )


class Caller(NamedTuple):
    name: str | None  # its own choice, which the SDK makes at random for each client
    peer: str

    @classmethod
    def of(cls, context: Context) -> "Caller":
        name = _metadata(context, CALLER)
        return cls(name if re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) else None, context.peer())
