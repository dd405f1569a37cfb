from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    DTYPE_FLOAT32: _ClassVar[Dtype]
    DTYPE_FLOAT64: _ClassVar[Dtype]
    DTYPE_FLOAT16: _ClassVar[Dtype]
    DTYPE_BFLOAT16: _ClassVar[Dtype]
    DTYPE_INT8: _ClassVar[Dtype]
    DTYPE_INT16: _ClassVar[Dtype]
    DTYPE_INT32: _ClassVar[Dtype]
    DTYPE_INT64: _ClassVar[Dtype]
    DTYPE_UINT8: _ClassVar[Dtype]
    DTYPE_UINT16: _ClassVar[Dtype]
    DTYPE_UINT32: _ClassVar[Dtype]
    DTYPE_UINT64: _ClassVar[Dtype]
    DTYPE_BOOL: _ClassVar[Dtype]

class Method(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METHOD_UNSPECIFIED: _ClassVar[Method]
    METHOD_FORWARD: _ClassVar[Method]
    METHOD_BACKWARD: _ClassVar[Method]
    METHOD_CROSS_ENTROPY: _ClassVar[Method]
DTYPE_UNSPECIFIED: Dtype
DTYPE_FLOAT32: Dtype
DTYPE_FLOAT64: Dtype
DTYPE_FLOAT16: Dtype
DTYPE_BFLOAT16: Dtype
DTYPE_INT8: Dtype
DTYPE_INT16: Dtype
DTYPE_INT32: Dtype
DTYPE_INT64: Dtype
DTYPE_UINT8: Dtype
DTYPE_UINT16: Dtype
DTYPE_UINT32: Dtype
DTYPE_UINT64: Dtype
DTYPE_BOOL: Dtype
METHOD_UNSPECIFIED: Method
METHOD_FORWARD: Method
METHOD_BACKWARD: Method
METHOD_CROSS_ENTROPY: Method

class ParameterName(_message.Message):
    __slots__ = ("run", "name", "epoch")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    run: str
    name: str
    epoch: int
    def __init__(self, run: _Optional[str] = ..., name: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("parameter", "incarnation", "round", "rank", "world_size", "writer", "sequence", "client")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    parameter: ParameterName
    incarnation: int
    round: int
    rank: int
    world_size: int
    writer: int
    sequence: int
    client: int
    def __init__(self, parameter: _Optional[_Union[ParameterName, _Mapping]] = ..., incarnation: _Optional[int] = ..., round: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., writer: _Optional[int] = ..., sequence: _Optional[int] = ..., client: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "values", "parameter", "omitted")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    parameter: ParameterName
    omitted: bool
    def __init__(self, dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., parameter: _Optional[_Union[ParameterName, _Mapping]] = ..., omitted: _Optional[bool] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "parameter", "omitted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    parameter: ParameterName
    omitted: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., parameter: _Optional[_Union[ParameterName, _Mapping]] = ..., omitted: _Optional[bool] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("integer", "number", "text", "flag", "integers")
    class Integers(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    integer: int
    number: float
    text: str
    flag: bool
    integers: Attribute.Integers
    def __init__(self, integer: _Optional[int] = ..., number: _Optional[float] = ..., text: _Optional[str] = ..., flag: _Optional[bool] = ..., integers: _Optional[_Union[Attribute.Integers, _Mapping]] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("op", "inputs", "attributes", "outputs")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    op: str
    inputs: _containers.MessageMap[str, Tensor]
    attributes: _containers.MessageMap[str, Attribute]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Mapping[str, Tensor]] = ..., attributes: _Optional[_Mapping[str, Attribute]] = ..., outputs: _Optional[_Iterable[str]] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("outputs",)
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.MessageMap[str, Tensor]
    def __init__(self, outputs: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class BackwardRequest(_message.Message):
    __slots__ = ("op", "inputs", "attributes", "grad_output", "gradients", "tickets")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    GRAD_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    op: str
    inputs: _containers.MessageMap[str, Tensor]
    attributes: _containers.MessageMap[str, Attribute]
    grad_output: Tensor
    gradients: _containers.RepeatedScalarFieldContainer[str]
    tickets: _containers.RepeatedCompositeFieldContainer[Ticket]
    def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Mapping[str, Tensor]] = ..., attributes: _Optional[_Mapping[str, Attribute]] = ..., grad_output: _Optional[_Union[Tensor, _Mapping]] = ..., gradients: _Optional[_Iterable[str]] = ..., tickets: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ...) -> None: ...

class BackwardResponse(_message.Message):
    __slots__ = ("gradients",)
    class GradientsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    gradients: _containers.MessageMap[str, Tensor]
    def __init__(self, gradients: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class CrossEntropyRequest(_message.Message):
    __slots__ = ("logits", "target", "weight", "sample_weight", "grad_output", "reduction", "ignore_index", "denominator", "axis", "label_smoothing", "z_loss", "softcap", "logit_scale", "outputs", "hidden", "linear_weight", "linear_bias")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    GRAD_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    IGNORE_INDEX_FIELD_NUMBER: _ClassVar[int]
    DENOMINATOR_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    Z_LOSS_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    LOGIT_SCALE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    LINEAR_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LINEAR_BIAS_FIELD_NUMBER: _ClassVar[int]
    logits: Tensor
    target: Tensor
    weight: Tensor
    sample_weight: Tensor
    grad_output: Tensor
    reduction: str
    ignore_index: int
    denominator: float
    axis: int
    label_smoothing: float
    z_loss: float
    softcap: float
    logit_scale: float
    outputs: _containers.RepeatedScalarFieldContainer[str]
    hidden: Tensor
    linear_weight: Tensor
    linear_bias: Tensor
    def __init__(self, logits: _Optional[_Union[Tensor, _Mapping]] = ..., target: _Optional[_Union[Tensor, _Mapping]] = ..., weight: _Optional[_Union[Tensor, _Mapping]] = ..., sample_weight: _Optional[_Union[Tensor, _Mapping]] = ..., grad_output: _Optional[_Union[Tensor, _Mapping]] = ..., reduction: _Optional[str] = ..., ignore_index: _Optional[int] = ..., denominator: _Optional[float] = ..., axis: _Optional[int] = ..., label_smoothing: _Optional[float] = ..., z_loss: _Optional[float] = ..., softcap: _Optional[float] = ..., logit_scale: _Optional[float] = ..., outputs: _Optional[_Iterable[str]] = ..., hidden: _Optional[_Union[Tensor, _Mapping]] = ..., linear_weight: _Optional[_Union[Tensor, _Mapping]] = ..., linear_bias: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class CrossEntropyResponse(_message.Message):
    __slots__ = ("loss", "grad", "total_weight", "lse", "argmax", "entropy", "grad_target", "grad_linear_weight", "grad_linear_bias", "normalizer")
    LOSS_FIELD_NUMBER: _ClassVar[int]
    GRAD_FIELD_NUMBER: _ClassVar[int]
    TOTAL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    ARGMAX_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    GRAD_TARGET_FIELD_NUMBER: _ClassVar[int]
    GRAD_LINEAR_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    GRAD_LINEAR_BIAS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZER_FIELD_NUMBER: _ClassVar[int]
    loss: Tensor
    grad: Tensor
    total_weight: Tensor
    lse: Tensor
    argmax: Tensor
    entropy: Tensor
    grad_target: Tensor
    grad_linear_weight: Tensor
    grad_linear_bias: Tensor
    normalizer: Tensor
    def __init__(self, loss: _Optional[_Union[Tensor, _Mapping]] = ..., grad: _Optional[_Union[Tensor, _Mapping]] = ..., total_weight: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., argmax: _Optional[_Union[Tensor, _Mapping]] = ..., entropy: _Optional[_Union[Tensor, _Mapping]] = ..., grad_target: _Optional[_Union[Tensor, _Mapping]] = ..., grad_linear_weight: _Optional[_Union[Tensor, _Mapping]] = ..., grad_linear_bias: _Optional[_Union[Tensor, _Mapping]] = ..., normalizer: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class InferShapeRequest(_message.Message):
    __slots__ = ("op", "inputs", "attributes", "outputs", "call")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    op: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    attributes: _containers.MessageMap[str, Attribute]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    call: CallHeader
    def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., attributes: _Optional[_Mapping[str, Attribute]] = ..., outputs: _Optional[_Iterable[str]] = ..., call: _Optional[_Union[CallHeader, _Mapping]] = ...) -> None: ...

class InferShapeResponse(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, outputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...

class ListOpsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListOpsResponse(_message.Message):
    __slots__ = ("ops",)
    OPS_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[OpInfo]
    def __init__(self, ops: _Optional[_Iterable[_Union[OpInfo, _Mapping]]] = ...) -> None: ...

class OpInfo(_message.Message):
    __slots__ = ("name", "doc", "inputs", "attributes", "outputs", "value_and_gradient")
    class Input(_message.Message):
        __slots__ = ("name", "doc", "elements", "optional", "differentiable", "may_be_omitted")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DOC_FIELD_NUMBER: _ClassVar[int]
        ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        OPTIONAL_FIELD_NUMBER: _ClassVar[int]
        DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
        MAY_BE_OMITTED_FIELD_NUMBER: _ClassVar[int]
        name: str
        doc: str
        elements: str
        optional: bool
        differentiable: bool
        may_be_omitted: bool
        def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., elements: _Optional[str] = ..., optional: _Optional[bool] = ..., differentiable: _Optional[bool] = ..., may_be_omitted: _Optional[bool] = ...) -> None: ...
    class Option(_message.Message):
        __slots__ = ("name", "doc", "allowed", "default_value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DOC_FIELD_NUMBER: _ClassVar[int]
        ALLOWED_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        doc: str
        allowed: str
        default_value: Attribute
        def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., allowed: _Optional[str] = ..., default_value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ("name", "doc", "on_request")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DOC_FIELD_NUMBER: _ClassVar[int]
        ON_REQUEST_FIELD_NUMBER: _ClassVar[int]
        name: str
        doc: str
        on_request: bool
        def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., on_request: _Optional[bool] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VALUE_AND_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    doc: str
    inputs: _containers.RepeatedCompositeFieldContainer[OpInfo.Input]
    attributes: _containers.RepeatedCompositeFieldContainer[OpInfo.Option]
    outputs: _containers.RepeatedCompositeFieldContainer[OpInfo.Output]
    value_and_gradient: str
    def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[OpInfo.Input, _Mapping]]] = ..., attributes: _Optional[_Iterable[_Union[OpInfo.Option, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[OpInfo.Output, _Mapping]]] = ..., value_and_gradient: _Optional[str] = ...) -> None: ...

class CallHeader(_message.Message):
    __slots__ = ("method", "op", "inputs", "attributes", "wanted", "tickets", "takes_compact")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    METHOD_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    TAKES_COMPACT_FIELD_NUMBER: _ClassVar[int]
    method: Method
    op: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    attributes: _containers.MessageMap[str, Attribute]
    wanted: _containers.RepeatedScalarFieldContainer[str]
    tickets: _containers.RepeatedCompositeFieldContainer[Ticket]
    takes_compact: bool
    def __init__(self, method: _Optional[_Union[Method, str]] = ..., op: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., attributes: _Optional[_Mapping[str, Attribute]] = ..., wanted: _Optional[_Iterable[str]] = ..., tickets: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ..., takes_compact: _Optional[bool] = ...) -> None: ...

class ReplyHeader(_message.Message):
    __slots__ = ("results", "compact")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    COMPACT_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    compact: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, results: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., compact: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...

class Sequel(_message.Message):
    __slots__ = ("rpc", "request")
    RPC_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    rpc: str
    request: bytes
    def __init__(self, rpc: _Optional[str] = ..., request: _Optional[bytes] = ...) -> None: ...

class CallFrame(_message.Message):
    __slots__ = ("id", "header", "data", "timeout", "session", "regions", "result_regions", "is_filling", "sequel")
    ID_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    RESULT_REGIONS_FIELD_NUMBER: _ClassVar[int]
    IS_FILLING_FIELD_NUMBER: _ClassVar[int]
    SEQUEL_FIELD_NUMBER: _ClassVar[int]
    id: int
    header: bytes
    data: _containers.RepeatedScalarFieldContainer[bytes]
    timeout: float
    session: bytes
    regions: _containers.RepeatedScalarFieldContainer[int]
    result_regions: _containers.RepeatedScalarFieldContainer[int]
    is_filling: bool
    sequel: Sequel
    def __init__(self, id: _Optional[int] = ..., header: _Optional[bytes] = ..., data: _Optional[_Iterable[bytes]] = ..., timeout: _Optional[float] = ..., session: _Optional[bytes] = ..., regions: _Optional[_Iterable[int]] = ..., result_regions: _Optional[_Iterable[int]] = ..., is_filling: _Optional[bool] = ..., sequel: _Optional[_Union[Sequel, _Mapping]] = ...) -> None: ...

class ReplyFrame(_message.Message):
    __slots__ = ("id", "header", "data", "regions", "error", "room", "streamed_input", "response")
    ID_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    STREAMED_INPUT_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    id: int
    header: bytes
    data: _containers.RepeatedScalarFieldContainer[bytes]
    regions: _containers.RepeatedScalarFieldContainer[int]
    error: Error
    room: _containers.RepeatedScalarFieldContainer[int]
    streamed_input: int
    response: bytes
    def __init__(self, id: _Optional[int] = ..., header: _Optional[bytes] = ..., data: _Optional[_Iterable[bytes]] = ..., regions: _Optional[_Iterable[int]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., room: _Optional[_Iterable[int]] = ..., streamed_input: _Optional[int] = ..., response: _Optional[bytes] = ...) -> None: ...

class Filled(_message.Message):
    __slots__ = ("id", "bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    bytes: int
    def __init__(self, id: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "reason", "message", "request_id")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    request_id: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("chunk_id", "chunk", "frames", "cancels", "filled")
    CHUNK_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    chunk_id: int
    chunk: bytes
    frames: _containers.RepeatedCompositeFieldContainer[CallFrame]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    filled: _containers.RepeatedCompositeFieldContainer[Filled]
    def __init__(self, chunk_id: _Optional[int] = ..., chunk: _Optional[bytes] = ..., frames: _Optional[_Iterable[_Union[CallFrame, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., filled: _Optional[_Iterable[_Union[Filled, _Mapping]]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("chunk_id", "chunk", "frames")
    CHUNK_ID_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    chunk_id: int
    chunk: bytes
    frames: _containers.RepeatedCompositeFieldContainer[ReplyFrame]
    def __init__(self, chunk_id: _Optional[int] = ..., chunk: _Optional[bytes] = ..., frames: _Optional[_Iterable[_Union[ReplyFrame, _Mapping]]] = ...) -> None: ...
