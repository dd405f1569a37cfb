"""What the operator and callers are told when the server cannot do its part."""

import logging

from lossd.protos.errors import LossdError, TooLarge, Unavailable
from lossd.server.kernels import DeviceLost, DoesNotFit

from .logs import new_id

_log = logging.getLogger(__name__)


class StartupError(Exception):
    """The server cannot start, for a reason that its operator can mend."""


def as_failure(error: Exception) -> LossdError:
    """What to tell the caller. A fault's traceback goes to the log, under an id that the message gives.

    It is logged here and not with its request, since it may belong to several, or to one that has ended.
    """
    if isinstance(error, LossdError):
        return error.with_traceback(None)  # whose frames would keep the call's tensors
    if isinstance(error, DoesNotFit):
        return TooLarge(str(error))
    if isinstance(error, DeviceLost):
        return Unavailable(f"the server is stopping, because {error}.")
    fault_id = new_id()
    _log.error("the server failed", exc_info=error, extra={"fields": {"fault_id": fault_id}})
    return LossdError(f"the server failed with {type(error).__name__}; its log has the details, as fault {fault_id}.")
