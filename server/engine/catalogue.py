"""The ops' declarations as ListOps gives them."""

from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import encode_attribute
from lossd.server.ops import OPS
from lossd.server.ops.core.attributes import Attribute
from lossd.server.ops.core.declaration import Input


def describe_ops() -> list[pb.OpInfo]:
    return [
        pb.OpInfo(
            name=op.name,
            doc=op.doc,
            inputs=map(_describe_input, op.inputs),
            attributes=map(_describe_attribute, op.attributes),
            outputs=[pb.OpInfo.Output(name=each.name, doc=each.doc, on_request=each.on_request) for each in op.outputs],
            value_and_gradient=op.value_and_gradient.of if op.value_and_gradient else None,
        )
        for op in OPS.values()
    ]


def _describe_input(each: Input) -> pb.OpInfo.Input:
    return pb.OpInfo.Input(
        name=each.name,
        doc=each.doc,
        elements=each.elements.value,
        optional=each.optional,
        differentiable=each.differentiable,
        may_be_omitted=not each.backward_reads,
    )


def _describe_attribute(each: Attribute) -> pb.OpInfo.Option:
    default = None if each.default is None else encode_attribute(each.name, each.default)
    return pb.OpInfo.Option(name=each.name, doc=each.doc, allowed=each.domain.words, default_value=default)
