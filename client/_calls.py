"""The calls of ops, written once for their blocking and non-blocking forms."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import Array, Spec, decode_specs

from ._arrays import as_array
from ._handles import Handle
from ._headers import call_request, could_be_attribute, infer_shape_request, names
from ._results import Results
from ._session import Session
from ._transports.base import Request

Tensor = Any  # whatever NumPy or DLPack reads, or a Handle
Names = str | Iterable[str]

_ELEMENTS = {"target": "integer or float", "negatives": "integer"}  # of the losses' inputs that are not floats


def _as_input(name: str, tensor: Tensor, elements: str) -> Array | Handle:
    return tensor if type(tensor) is Handle else as_array(name, tensor, elements)


class OpCalls[Arrays, Specs, Ops](abc.ABC):
    """Every call takes `timeout`, in seconds, which defaults to the one given to `connect`."""

    _session: Session

    def cross_entropy(
        self,
        logits: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        sample_weight: Tensor | None = None,
        grad_output: Tensor | None = None,
        outputs: Names = (),
        timeout: float | None = None,
        **attributes: Any,
    ) -> Arrays:
        """`loss`, `total_weight` and `grad`, the gradient for the logits, in one pass.

        `target` holds class indices, or probabilities shaped like the logits. `attributes` are those of the
        op: reduction, ignore_index, denominator, axis, label_smoothing, z_loss, softcap and logit_scale.
        `grad_output` is the upstream gradient, ones by default. `outputs` asks for any of "lse", "argmax",
        "entropy" and "grad_target".
        """
        optional = {"weight": weight, "sample_weight": sample_weight, "grad_output": grad_output}
        return self._compute(
            timeout, _loss_request, "cross_entropy", {"input": logits, "target": target}, optional, attributes, outputs
        )

    def linear_cross_entropy(
        self,
        hidden: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
        sample_weight: Tensor | None = None,
        grad_output: Tensor | None = None,
        outputs: Names = (),
        timeout: float | None = None,
        **attributes: Any,
    ) -> Arrays:
        """As `cross_entropy`, of the logits hidden·linear_weightᵀ + linear_bias. `grad` is that for `hidden`.

        The classes are on the last axis. `outputs` also offers "grad_linear_weight", "grad_linear_bias"
        and "normalizer". `attributes` also offer cosine, margin and angular_margin.
        """
        required = {"input": hidden, "linear_weight": linear_weight, "target": target}
        optional = {
            "linear_bias": linear_bias,
            "weight": weight,
            "sample_weight": sample_weight,
            "grad_output": grad_output,
        }
        return self._compute(timeout, _loss_request, "linear_cross_entropy", required, optional, attributes, outputs)

    def sampled_cross_entropy(
        self,
        hidden: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        negatives: Tensor,
        log_q: Tensor | None = None,
        target_log_q: Tensor | None = None,
        *,
        linear_bias: Tensor | None = None,
        sample_weight: Tensor | None = None,
        grad_output: Tensor | None = None,
        outputs: Names = (),
        timeout: float | None = None,
        **attributes: Any,
    ) -> Arrays:
        """As `linear_cross_entropy`, over each position's target and its `negatives`: (K) for all, or (…, K) for each.

        `log_q` and `target_log_q` are subtracted from their final logits. `attributes` are reduction, ignore_index,
        denominator, logit_scale, cosine, margin, angular_margin and sparse.
        """
        required = {"input": hidden, "linear_weight": linear_weight, "target": target, "negatives": negatives}
        optional = {"log_q": log_q, "target_log_q": target_log_q, "linear_bias": linear_bias}
        optional |= {"sample_weight": sample_weight, "grad_output": grad_output}
        return self._compute(timeout, _loss_request, "sampled_cross_entropy", required, optional, attributes, outputs)

    def forward(self, op: str, /, *, outputs: Names = (), timeout: float | None = None, **arguments: Any) -> Arrays:
        """An op's `output` and its further outputs. `arguments` are its inputs and attributes, by name."""
        return self._compute(timeout, op_request, self._session, pb.METHOD_FORWARD, op, arguments, outputs, timeout)

    def backward(
        self,
        op: str,
        grad_output: Tensor,
        /,
        *,
        gradients: Names = (),
        timeout: float | None = None,
        **arguments: Any,
    ) -> Arrays:
        """Gradients by input name: those in `gradients`, or by default all but the target's."""
        return self._compute(
            timeout,
            op_request,
            self._session,
            pb.METHOD_BACKWARD,
            op,
            {**arguments, "grad_output": grad_output},
            gradients,
            timeout,
        )

    def value_and_gradient(
        self, op: str, /, *, outputs: Names = (), timeout: float | None = None, **arguments: Any
    ) -> Arrays:
        """`loss`, `grad` and further outputs in one pass, for an op that declares that. `grad_output` is optional."""
        return self._compute(
            timeout, op_request, self._session, pb.METHOD_CROSS_ENTROPY, op, arguments, outputs, timeout
        )

    def infer_shape(self, op: str, /, *, outputs: Names = (), timeout: float | None = None, **arguments: Any) -> Specs:
        """The Spec of each result of `forward`. Inputs are Specs, or tensors whose data stays here."""

        def request() -> pb.InferShapeRequest:
            inputs, attributes = _sort(self._session, op, arguments, timeout)
            specs = {name: Spec(each.shape, each.dtype) for name, each in inputs.items()}
            return infer_shape_request(op, specs, attributes, names(outputs))

        specs: Specs = self._ask("InferShape", request, lambda reply: Results(decode_specs(reply.outputs)), timeout)
        return specs

    def list_ops(self, *, timeout: float | None = None) -> Ops:
        """Each op's declaration, an `OpInfo` message, by name."""
        ops: Ops = self._ask(
            "ListOps", pb.ListOpsRequest, lambda reply: Results({op.name: op for op in reply.ops}), timeout
        )
        return ops

    @abc.abstractmethod
    def _compute(self, timeout: float | None, build: Callable[..., Request], *arguments: Any) -> Arrays:
        """Make the call `build(*arguments)`. It is built here, so that its errors arrive as others do."""

    @abc.abstractmethod
    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        """Make a unary call."""


def _loss_request(
    op: str,
    required: Mapping[str, Tensor],
    optional: Mapping[str, Tensor | None],
    attributes: Mapping[str, Any],
    wanted: Names,
) -> Request:
    """Needs no declaration, and so no call to fetch it."""
    inputs = {name: _as_input(name, tensor, _ELEMENTS.get(name, "float")) for name, tensor in required.items()}
    for name, tensor in optional.items():
        if tensor is not None:
            inputs[name] = _as_input(name, tensor, "float")
    return call_request(pb.METHOD_CROSS_ENTROPY, op, inputs, attributes, names(wanted))


def op_request(
    session: Session, method: pb.Method, op: str, arguments: Mapping[str, Any], wanted: Names, timeout: float | None
) -> Request:
    inputs, attributes = _sort(session, op, arguments, timeout)
    for name, each in inputs.items():
        declared = method == pb.METHOD_BACKWARD and session.declarations(timeout).get(op, {}).get(name)
        if declared and declared.may_be_omitted and not isinstance(each, Handle):
            inputs[name] = Spec(each.shape, each.dtype)
        elif isinstance(each, Spec):
            raise InvalidArgument(f"{quoted(name)} is a Spec, which only infer_shape takes in its place.")
    return call_request(method, op, inputs, attributes, names(wanted))


def _sort(
    session: Session, op: str, arguments: Mapping[str, Any], timeout: float | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tell inputs from attributes. A list or a number can be either, so the op's declaration decides."""
    if not isinstance(op, str):
        raise InvalidArgument(f"the op must be given by its name; got {quoted(op)}.")
    declared = session.declarations(timeout).get(op, {})
    inputs, attributes = {}, {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name in declared:
            elements = known.elements if (known := declared[name]) else None
        else:  # either choice gets the server's diagnosis, if the value can be sent that way
            elements = "numeric" if name == "grad_output" or not could_be_attribute(value) else None
        if elements:
            inputs[name] = value if isinstance(value, Spec) else _as_input(name, value, elements)
        else:
            attributes[name] = value
    return inputs, attributes
