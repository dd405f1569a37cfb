"""The exception tree."""

from collections.abc import Iterator
from types import TracebackType
from typing import ClassVar, Self

_LONGEST_QUOTE = 48


class LossdError(Exception):
    """A call failed. Raised as itself for a fault in the server."""

    code: ClassVar[str] = "INTERNAL"  # the name of its gRPC status
    reason: ClassVar[str] = "INTERNAL"

    request_id: str | None = None
    """Finds the call in the server's log. None if the call did not get that far."""

    is_partial = False
    """Whether other shards may have carried out the call that this one failed."""

    def identified(self, request_id: str | None) -> Self:
        """With the id, which a traceback then shows as its innermost frame."""
        if request_id:
            self.request_id = request_id
            self.__traceback__ = _traceback_in(f"<lossd request id: {request_id}>")
        return self

    def __setstate__(self, state: dict[str, object] | None) -> None:
        """Copying and pickling drop the traceback."""
        super().__setstate__(state)
        self.identified(self.request_id)


def _traceback_in(file: str) -> TracebackType:
    """One made-up frame. A note would stand below the message, and a `__cause__` would hide the error's context."""

    def call() -> Iterator[None]:  # a generator's frame does not keep its caller's alive
        yield

    call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=1)
    return TracebackType(None, call().gi_frame, 0, 1)  # type: ignore[attr-defined]


class InvalidArgument(LossdError, ValueError):
    """The request is wrong, and the message says how."""

    code = reason = "INVALID_ARGUMENT"


class TooLarge(LossdError):
    """The request would not fit even if the server were idle."""

    code, reason = "RESOURCE_EXHAUSTED", "TOO_LARGE"


class Overloaded(LossdError):
    """The server was full. The SDK raises this only after trying until the deadline."""

    code, reason = "RESOURCE_EXHAUSTED", "OVERLOADED"


class DeadlineExceeded(LossdError, TimeoutError):
    """The call's time ran out."""

    code = reason = "DEADLINE_EXCEEDED"


class Cancelled(LossdError):
    """The caller withdrew the call or closed the client."""

    code = reason = "CANCELLED"


class Unavailable(LossdError, ConnectionError):
    """The server cannot be reached."""

    code = reason = "UNAVAILABLE"


class Unauthenticated(LossdError, PermissionError):
    """The call has no token, or one that the server does not accept."""

    code = reason = "UNAUTHENTICATED"


class NotFound(LossdError, LookupError):
    """The server has no such parameter or checkpoint."""

    code = reason = "NOT_FOUND"


class AlreadyExists(LossdError):
    """A parameter has that name."""

    code = reason = "ALREADY_EXISTS"


class Conflict(LossdError):
    """The caller and the server disagree on where training stands, and the message says how to go on."""

    code = reason = "FAILED_PRECONDITION"


class StorageError(LossdError):
    """The server cannot write a checkpoint, or cannot read one."""

    code = reason = "DATA_LOSS"


def quoted(value: object) -> str:
    """A caller's value as one short line of ASCII, fit for a message or a log."""
    text = ascii(value[: _LONGEST_QUOTE + 1] if isinstance(value, str | tuple) else value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def parameter_label(run: str, name: str) -> str:
    """What messages call a parameter."""
    return f"the parameter {quoted(name)}" + (f" of the run {quoted(run)}" if run else "")
