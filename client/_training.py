"""The calls that train resident parameters."""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..protos import lossd_pb2 as pb
from ..protos import parameters_pb2 as messages
from ..protos.attributes import encode_attributes
from ..protos.errors import Conflict, InvalidArgument, NotFound, TooLarge, quoted
from ._calls import Names, Tensor
from ._checks import checked_number
from ._errands import wait_for_errands
from ._handles import Handle
from ._headers import names, plain_attributes
from ._parameters import ParameterCalls

Handles: TypeAlias = Handle | Iterable[Handle]

_PATIENT_SHARE = 0.9  # of a timeout, after which the server names the missing ranks, in time for the caller to hear


class TrainingCalls(ParameterCalls, abc.ABC):
    def accumulate(
        self, op: str, grad_output: Tensor, /, *, gradients: Names = (), timeout: float | None = None, **arguments: Any
    ) -> None:
        """As `backward`, but the gradients are added to those of trainable parameters, exactly once.

        `gradients` names the inputs to add to: by default all that are trainable.
        """
        trainable = {name: each for name, each in arguments.items() if isinstance(each, Handle) and each.trainable}
        wanted = list(names(gradients) or trainable)
        if not wanted or not trainable.keys() >= set(wanted):
            raise InvalidArgument(
                f"accumulate adds to handles that were put as trainable, of which the call has {list(trainable)}; "
                f"it was asked for {wanted}."
            )
        self._link.route.check_one_server()
        handles = list(dict.fromkeys(trainable[name] for name in wanted))
        arguments["grad_output"] = grad_output
        header, arrays = self._op_request(pb.METHOD_BACKWARD, op, arguments, wanted, timeout)
        header += pb.CallHeader(tickets=_tickets(handles)).SerializeToString()  # protobuf merges what is concatenated
        try:
            self._compute(lambda: (header, arrays), timeout)
        except (InvalidArgument, TooLarge, Conflict, NotFound):
            raise
        except BaseException:
            for handle in handles:
                handle.is_in_doubt = True
            raise

    def sync(self, parameters: Handles, *, timeout: float | None = None) -> list[float]:
        """Wait for every rank, and give the squared norm of each gradient: inf or NaN unless all of it is finite."""
        request = messages.SyncRequest(tickets=_tickets(_listed(parameters)))
        return list(self._meet("Sync", request, timeout).squared_norms)

    def step(
        self,
        /,
        parameters: Handles | Mapping[Handle, Mapping[str, Any]],
        algorithm: str | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        """Wait for every rank, update the parameters by the mean of the ranks' gradients, and clear those.

        `algorithm` is "sgd", "adam", "adamw", "adagrad" or "sparse_adam", and `options` are PyTorch's for it. Beside
        them, `scale` multiplies the gradient first and `restart=True` drops the optimizer's state. A mapping
        gives each parameter an algorithm or options of its own.
        """
        own = parameters if isinstance(parameters, Mapping) else {handle: {} for handle in _listed(parameters)}
        if not all(isinstance(each, Mapping) for each in own.values()):
            raise InvalidArgument("each parameter's own options must be a mapping, such as {'algorithm': 'adam'}.")
        rules = [_rule(**{"algorithm": algorithm, **options, **each}) for each in own.values()]
        self._decide(_listed(own), rules, timeout)

    def skip(self, parameters: Handles, *, timeout: float | None = None) -> None:
        """Wait for every rank, and clear the gradients without a step."""
        self._decide(_listed(parameters), [], timeout)

    def _meet(self, rpc: str, request: Any, timeout: float | None) -> Any:
        def attempt(method: Any, **options: Any) -> Any:
            request.patience = _PATIENT_SHARE * options["timeout"]
            return method(request, **options)

        return self._rpc_to_one(rpc, timeout).run(attempt)

    def _decide(self, handles: list[Handle], rules: list[messages.Rule], timeout: float | None) -> None:
        request = messages.StepRequest(tickets=_tickets(handles, to_drop=not rules), rules=rules)
        for handle, info in zip(handles, self._meet("Step", request, timeout).parameters):
            handle.follow(info)


def _tickets(handles: list[Handle], *, to_drop: bool = False) -> list[pb.Ticket]:
    wait_for_errands(handles)
    return [handle.ticket(to_drop=to_drop) for handle in handles]


def _listed(parameters: Handles) -> list[Handle]:
    handles = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    if not all(isinstance(each, Handle) for each in handles):
        raise InvalidArgument(f"parameters must be handles from put or attach; got {quoted(parameters)}.")
    return handles


def _rule(
    algorithm: object, scale: float | None = None, restart: bool = False, betas: Any = None, **options: Any
) -> messages.Rule:
    if betas is not None:
        try:
            options["beta1"], options["beta2"] = betas
        except (TypeError, ValueError):
            raise InvalidArgument(f"betas must be a pair of numbers; got {quoted(betas)}.") from None
    # As in PyTorch, a tensor of any shape will do for a number if it has one element.
    options |= {name: each.item() for name, each in options.items() if math.prod(getattr(each, "shape", [0])) == 1}
    return messages.Rule(
        algorithm=str(getattr(algorithm, "__name__", algorithm)),
        options=encode_attributes(plain_attributes(options)),
        scale=None if scale is None else checked_number("scale", scale),
        restart=bool(restart),
    )
