"""The calls that keep tensors on the server, train them there and save them."""

import abc
import contextlib
import math
import operator
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..protos import lossd_pb2 as pb
from ..protos import parameters_pb2 as messages
from ..protos.attributes import encode_attributes
from ..protos.errors import Conflict, InvalidArgument, NotFound, TooLarge, quoted
from ..protos.parameters_pb2_grpc import ParameterServiceStub
from ..protos.tensors import Array, Spec, encode_specs
from ._arrays import as_array
from ._calls import Calls, Names, Tensor
from ._errands import wait_for_errands
from ._handles import Drawn, Handle, checked_number
from ._headers import names, plain_attributes
from ._link import Link
from ._results import Results
from ._transfers import Progress, download, upload

Handles: TypeAlias = Handle | Iterable[Handle]

_IF_EXISTS = {
    "error": messages.IF_EXISTS_UNSPECIFIED,
    "replace": messages.IF_EXISTS_REPLACE,
    "attach": messages.IF_EXISTS_ATTACH,
    "take_over": messages.IF_EXISTS_TAKE_OVER,
}
_PATIENT_SHARE = 0.9  # of a timeout, after which the server names the missing ranks, in time for the caller to hear


class ParameterCalls(Calls[Results[Array], Results[Spec], Results[pb.OpInfo]], abc.ABC):
    """Names are those of the run that was given to `connect`."""

    _link: Link

    def put(
        self,
        name: str,
        value: Tensor | Drawn,
        *,
        trainable: bool = False,
        exists: str = "error",
        world_size: int = 1,
        progress: Progress = True,
        timeout: float | None = None,
    ) -> Handle:
        """Store a tensor, or a `Normal` or `Uniform` that the server draws. The caller is rank 0 of those who train it.

        If the name is in use, `exists` says to raise an "error", to "replace" the parameter, to "attach" to it, or to
        "take_over" from a job that left it in mid-step. `progress(done, total)` hears of the bytes that are sent;
        by default a long transfer shows a bar on a terminal.
        """
        if (choice := _IF_EXISTS.get(str(exists).lower())) is None:
            raise InvalidArgument(f"exists is {quoted(exists)}, but must be one of {', '.join(map(repr, _IF_EXISTS))}.")
        place = _checked_place(0, world_size)
        first = messages.PutRequest(
            parameter=self._name(name), trainable=bool(trainable), if_exists=choice, upload=secrets.randbits(64)
        )
        if isinstance(value, Drawn):
            array, spec = None, value.spec
            first.distribution.CopyFrom(value.distribution)
        else:
            array = as_array(name, value, "float" if trainable else "numeric")
            spec = Spec(array.shape, array.dtype)
        (encoded,) = encode_specs({name: spec})
        first.dtype, first.shape[:] = encoded.dtype, encoded.shape
        rpc = self._link.rpc_to_one(ParameterServiceStub, timeout, large=True)
        return Handle(rpc.run(lambda stub, **options: upload(stub, first, array, progress, **options)), *place)

    def attach(self, name: str, *, rank: int = 0, world_size: int = 1, timeout: float | None = None) -> Handle:
        """A handle to a parameter that is on the server already."""
        place = _checked_place(rank, world_size)
        request = messages.ListRequest(run=self._link.run, name=self._name(name).name)
        return Handle(self._link.ask(ParameterServiceStub, "List", request, timeout).parameters[0], *place)

    def get(self, parameter: str | Handle, *, progress: Progress = True, timeout: float | None = None) -> Array:
        """A copy of a parameter."""
        request = messages.GetRequest(parameter=self._name(parameter))
        rpc = self._link.rpc(ParameterServiceStub, timeout, large=True)
        return rpc.run(lambda stub, **options: download(stub, request, progress, **options))

    def list_parameters(self, *, timeout: float | None = None) -> dict[str, Handle]:
        """The run's parameters and those that the server loaded from files, by name."""
        return _by_name(self._link.ask(ParameterServiceStub, "List", messages.ListRequest(run=self._link.run), timeout))

    def delete(self, parameter: str | Handle, *, timeout: float | None = None) -> bool:
        """Free a parameter, and tell whether there was one."""
        return bool(self._tell("Delete", messages.DeleteRequest(parameter=self._name(parameter)), timeout).existed)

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
        handles = list(dict.fromkeys(trainable[name] for name in wanted))
        arguments["grad_output"] = grad_output
        header, arrays = self._op_request(pb.METHOD_BACKWARD, op, arguments, wanted, timeout)
        header += pb.CallHeader(tickets=_tickets(handles)).SerializeToString()  # messages that are joined merge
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

    def save(self, checkpoint: str, *, timeout: float | None = None) -> None:
        """Write the run's parameters and their optimizer state to the server's state folder, whole or not at all."""
        request = messages.SaveRequest(run=self._link.run, checkpoint=checked_name("checkpoint", checkpoint))
        self._tell("Save", request, timeout)

    def load(self, checkpoint: str, *, timeout: float | None = None) -> dict[str, Handle]:
        """Replace the parameters that a checkpoint holds. Older handles to them can read but not train."""
        request = messages.LoadRequest(run=self._link.run, checkpoint=checked_name("checkpoint", checkpoint))
        return _by_name(self._tell("Load", request, timeout))

    def _name(self, parameter: str | Handle) -> pb.ParameterName:
        if isinstance(parameter, Handle):
            return pb.ParameterName(run=parameter.run, name=parameter.name)
        return pb.ParameterName(run=self._link.run, name=checked_name("parameter", parameter))

    def _tell(self, rpc: str, request: Any, timeout: float | None) -> Any:
        return self._link.rpc_to_one(ParameterServiceStub, timeout).run(
            lambda stub, **options: getattr(stub, rpc)(request, **options)
        )

    def _meet(self, rpc: str, request: Any, timeout: float | None) -> Any:
        def attempt(stub: Any, **options: Any) -> Any:
            request.patience = _PATIENT_SHARE * options["timeout"]
            return getattr(stub, rpc)(request, **options)

        return self._link.rpc_to_one(ParameterServiceStub, timeout).run(attempt)

    def _decide(self, handles: list[Handle], rules: list[messages.Rule], timeout: float | None) -> None:
        request = messages.StepRequest(tickets=_tickets(handles, to_drop=not rules), rules=rules)
        for handle, info in zip(handles, self._meet("Step", request, timeout).parameters):
            handle.follow(info)


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise InvalidArgument(f"a {what}'s name must be a string of valid Unicode; got {quoted(name)}.")
    return name


def _checked_place(rank: int, world_size: int) -> tuple[int, int]:
    with contextlib.suppress(TypeError):
        if 0 <= operator.index(rank) < operator.index(world_size) < 2**32:
            return int(rank), int(world_size)
    raise InvalidArgument(
        f"rank is {quoted(rank)} and world_size {quoted(world_size)}, but must be integers with 0 <= rank < world_size."
    )


def _tickets(handles: list[Handle], *, to_drop: bool = False) -> list[pb.Ticket]:
    wait_for_errands(handles)
    return [handle.ticket(to_drop=to_drop) for handle in handles]


def _listed(parameters: Handles) -> list[Handle]:
    handles = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    if not all(isinstance(each, Handle) for each in handles):
        raise InvalidArgument(f"parameters must be handles from put or attach; got {quoted(parameters)}.")
    return handles


def _by_name(reply: Any) -> dict[str, Handle]:
    return {info.parameter.name: Handle(info) for info in reply.parameters}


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
