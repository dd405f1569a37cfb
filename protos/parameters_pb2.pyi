from lossd.protos import lossd_pb2 as _lossd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class IfExists(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    IF_EXISTS_UNSPECIFIED: _ClassVar[IfExists]
    IF_EXISTS_REPLACE: _ClassVar[IfExists]
    IF_EXISTS_ATTACH: _ClassVar[IfExists]
    IF_EXISTS_TAKE_OVER: _ClassVar[IfExists]
IF_EXISTS_UNSPECIFIED: IfExists
IF_EXISTS_REPLACE: IfExists
IF_EXISTS_ATTACH: IfExists
IF_EXISTS_TAKE_OVER: IfExists

class ParameterInfo(_message.Message):
    __slots__ = ("parameter", "dtype", "shape", "trainable", "incarnation", "round", "steps", "algorithm", "bytes", "lineage")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    parameter: _lossd_pb2.ParameterName
    dtype: _lossd_pb2.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    trainable: bool
    incarnation: int
    round: int
    steps: int
    algorithm: str
    bytes: int
    lineage: int
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., dtype: _Optional[_Union[_lossd_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., trainable: _Optional[bool] = ..., incarnation: _Optional[int] = ..., round: _Optional[int] = ..., steps: _Optional[int] = ..., algorithm: _Optional[str] = ..., bytes: _Optional[int] = ..., lineage: _Optional[int] = ...) -> None: ...

class Distribution(_message.Message):
    __slots__ = ("kind", "center", "spread", "seed")
    KIND_FIELD_NUMBER: _ClassVar[int]
    CENTER_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    kind: str
    center: float
    spread: float
    seed: int
    def __init__(self, kind: _Optional[str] = ..., center: _Optional[float] = ..., spread: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("parameter", "dtype", "shape", "trainable", "if_exists", "distribution", "upload", "data")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    IF_EXISTS_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    parameter: _lossd_pb2.ParameterName
    dtype: _lossd_pb2.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    trainable: bool
    if_exists: IfExists
    distribution: Distribution
    upload: int
    data: bytes
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., dtype: _Optional[_Union[_lossd_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., trainable: _Optional[bool] = ..., if_exists: _Optional[_Union[IfExists, str]] = ..., distribution: _Optional[_Union[Distribution, _Mapping]] = ..., upload: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ParameterInfo
    def __init__(self, info: _Optional[_Union[ParameterInfo, _Mapping]] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("parameter",)
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    parameter: _lossd_pb2.ParameterName
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("info", "data")
    INFO_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    info: ParameterInfo
    data: bytes
    def __init__(self, info: _Optional[_Union[ParameterInfo, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("run", "name")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    run: str
    name: str
    def __init__(self, run: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("parameter", "client")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    parameter: _lossd_pb2.ParameterName
    client: int
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., client: _Optional[int] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: _Optional[bool] = ...) -> None: ...

class SyncRequest(_message.Message):
    __slots__ = ("tickets", "patience")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    patience: float
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., patience: _Optional[float] = ...) -> None: ...

class SyncResponse(_message.Message):
    __slots__ = ("squared_norms",)
    SQUARED_NORMS_FIELD_NUMBER: _ClassVar[int]
    squared_norms: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, squared_norms: _Optional[_Iterable[float]] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("algorithm", "options", "scale", "restart")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _lossd_pb2.Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_lossd_pb2.Attribute, _Mapping]] = ...) -> None: ...
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    RESTART_FIELD_NUMBER: _ClassVar[int]
    algorithm: str
    options: _containers.MessageMap[str, _lossd_pb2.Attribute]
    scale: float
    restart: bool
    def __init__(self, algorithm: _Optional[str] = ..., options: _Optional[_Mapping[str, _lossd_pb2.Attribute]] = ..., scale: _Optional[float] = ..., restart: _Optional[bool] = ...) -> None: ...

class ReserveRequest(_message.Message):
    __slots__ = ("parameters", "rules")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.ParameterName]
    rules: _containers.RepeatedCompositeFieldContainer[Rule]
    def __init__(self, parameters: _Optional[_Iterable[_Union[_lossd_pb2.ParameterName, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[Rule, _Mapping]]] = ...) -> None: ...

class ReserveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("tickets", "factors")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    factors: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., factors: _Optional[_Iterable[float]] = ...) -> None: ...

class ScaleResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("tickets", "rules", "patience")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    rules: _containers.RepeatedCompositeFieldContainer[Rule]
    patience: float
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[Rule, _Mapping]]] = ..., patience: _Optional[float] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("tickets", "id")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    id: int
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., id: _Optional[int] = ...) -> None: ...

class SettleResponse(_message.Message):
    __slots__ = ("parameters", "is_under_way")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    IS_UNDER_WAY_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    is_under_way: bool
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ..., is_under_way: _Optional[bool] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("client", "leaving")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    client: int
    leaving: bool
    def __init__(self, client: _Optional[int] = ..., leaving: _Optional[bool] = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("run", "checkpoint", "seen")
    class Seen(_message.Message):
        __slots__ = ("parameter", "lineage")
        PARAMETER_FIELD_NUMBER: _ClassVar[int]
        LINEAGE_FIELD_NUMBER: _ClassVar[int]
        parameter: _lossd_pb2.ParameterName
        lineage: int
        def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., lineage: _Optional[int] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    run: str
    checkpoint: str
    seen: _containers.RepeatedCompositeFieldContainer[SaveRequest.Seen]
    def __init__(self, run: _Optional[str] = ..., checkpoint: _Optional[str] = ..., seen: _Optional[_Iterable[_Union[SaveRequest.Seen, _Mapping]]] = ...) -> None: ...

class SaveResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("run", "checkpoint", "only", "client", "take_over", "id")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    TAKE_OVER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    run: str
    checkpoint: str
    only: _containers.RepeatedScalarFieldContainer[str]
    client: int
    take_over: bool
    id: int
    def __init__(self, run: _Optional[str] = ..., checkpoint: _Optional[str] = ..., only: _Optional[_Iterable[str]] = ..., client: _Optional[int] = ..., take_over: _Optional[bool] = ..., id: _Optional[int] = ...) -> None: ...

class LoadResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class CheckpointInfo(_message.Message):
    __slots__ = ("name", "bytes", "saved")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    name: str
    bytes: int
    saved: float
    def __init__(self, name: _Optional[str] = ..., bytes: _Optional[int] = ..., saved: _Optional[float] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: str
    def __init__(self, run: _Optional[str] = ...) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ("checkpoints",)
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[CheckpointInfo]
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[CheckpointInfo, _Mapping]]] = ...) -> None: ...

class DeleteCheckpointRequest(_message.Message):
    __slots__ = ("run", "checkpoint")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    run: str
    checkpoint: str
    def __init__(self, run: _Optional[str] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class DeleteCheckpointResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: _Optional[bool] = ...) -> None: ...
