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

class Part(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PART_UNSPECIFIED: _ClassVar[Part]
    PART_OPTIMIZER_STATE: _ClassVar[Part]
IF_EXISTS_UNSPECIFIED: IfExists
IF_EXISTS_REPLACE: IfExists
IF_EXISTS_ATTACH: IfExists
IF_EXISTS_TAKE_OVER: IfExists
PART_UNSPECIFIED: Part
PART_OPTIMIZER_STATE: Part

class ParameterInfo(_message.Message):
    __slots__ = ("parameter", "dtype", "shape", "trainable", "incarnation", "round", "steps", "algorithm", "bytes", "lineage", "state_names", "is_from_file", "rejoins", "vote", "last_writes", "is_changing")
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
    STATE_NAMES_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_FILE_FIELD_NUMBER: _ClassVar[int]
    REJOINS_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    LAST_WRITES_FIELD_NUMBER: _ClassVar[int]
    IS_CHANGING_FIELD_NUMBER: _ClassVar[int]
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
    state_names: _containers.RepeatedScalarFieldContainer[str]
    is_from_file: bool
    rejoins: int
    vote: int
    last_writes: _containers.RepeatedScalarFieldContainer[int]
    is_changing: bool
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., dtype: _Optional[_Union[_lossd_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., trainable: _Optional[bool] = ..., incarnation: _Optional[int] = ..., round: _Optional[int] = ..., steps: _Optional[int] = ..., algorithm: _Optional[str] = ..., bytes: _Optional[int] = ..., lineage: _Optional[int] = ..., state_names: _Optional[_Iterable[str]] = ..., is_from_file: _Optional[bool] = ..., rejoins: _Optional[int] = ..., vote: _Optional[int] = ..., last_writes: _Optional[_Iterable[int]] = ..., is_changing: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("parameter", "part", "rows")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    parameter: _lossd_pb2.ParameterName
    part: Part
    rows: _lossd_pb2.Tensor
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., part: _Optional[_Union[Part, str]] = ..., rows: _Optional[_Union[_lossd_pb2.Tensor, _Mapping]] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("info", "data", "tensors")
    INFO_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    info: ParameterInfo
    data: bytes
    tensors: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.TensorSpec]
    def __init__(self, info: _Optional[_Union[ParameterInfo, _Mapping]] = ..., data: _Optional[bytes] = ..., tensors: _Optional[_Iterable[_Union[_lossd_pb2.TensorSpec, _Mapping]]] = ...) -> None: ...

class Writer(_message.Message):
    __slots__ = ("parameter", "call", "rank", "world_size", "change")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    parameter: _lossd_pb2.ParameterName
    call: int
    rank: int
    world_size: int
    change: int
    def __init__(self, parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., call: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., change: _Optional[int] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("writer", "id", "part", "tensors", "distribution", "algorithm", "steps", "data")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    writer: Writer
    id: bytes
    part: Part
    tensors: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.TensorSpec]
    distribution: Distribution
    algorithm: str
    steps: int
    data: bytes
    def __init__(self, writer: _Optional[_Union[Writer, _Mapping]] = ..., id: _Optional[bytes] = ..., part: _Optional[_Union[Part, str]] = ..., tensors: _Optional[_Iterable[_Union[_lossd_pb2.TensorSpec, _Mapping]]] = ..., distribution: _Optional[_Union[Distribution, _Mapping]] = ..., algorithm: _Optional[str] = ..., steps: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ParameterInfo
    def __init__(self, info: _Optional[_Union[ParameterInfo, _Mapping]] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("writer", "part", "run", "checkpoint", "name")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    writer: Writer
    part: Part
    run: str
    checkpoint: str
    name: str
    def __init__(self, writer: _Optional[_Union[Writer, _Mapping]] = ..., part: _Optional[_Union[Part, str]] = ..., run: _Optional[str] = ..., checkpoint: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ParameterInfo
    def __init__(self, info: _Optional[_Union[ParameterInfo, _Mapping]] = ...) -> None: ...

class ResizeRequest(_message.Message):
    __slots__ = ("writer", "rows")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    writer: Writer
    rows: int
    def __init__(self, writer: _Optional[_Union[Writer, _Mapping]] = ..., rows: _Optional[int] = ...) -> None: ...

class ResizeResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ParameterInfo
    def __init__(self, info: _Optional[_Union[ParameterInfo, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("tickets", "patience", "maximum")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    MAXIMUM_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    patience: float
    maximum: bool
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., patience: _Optional[float] = ..., maximum: _Optional[bool] = ...) -> None: ...

class SyncResponse(_message.Message):
    __slots__ = ("squared_norms", "maxima")
    SQUARED_NORMS_FIELD_NUMBER: _ClassVar[int]
    MAXIMA_FIELD_NUMBER: _ClassVar[int]
    squared_norms: _containers.RepeatedScalarFieldContainer[float]
    maxima: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, squared_norms: _Optional[_Iterable[float]] = ..., maxima: _Optional[_Iterable[float]] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("algorithm", "options", "scale", "restart", "zero_if_missing")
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
    ZERO_IF_MISSING_FIELD_NUMBER: _ClassVar[int]
    algorithm: str
    options: _containers.MessageMap[str, _lossd_pb2.Attribute]
    scale: float
    restart: bool
    zero_if_missing: bool
    def __init__(self, algorithm: _Optional[str] = ..., options: _Optional[_Mapping[str, _lossd_pb2.Attribute]] = ..., scale: _Optional[float] = ..., restart: _Optional[bool] = ..., zero_if_missing: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("tickets", "factors", "bounds", "patience")
    class Bounds(_message.Message):
        __slots__ = ("low", "high")
        LOW_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        low: float
        high: float
        def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    factors: _containers.RepeatedScalarFieldContainer[float]
    bounds: _containers.RepeatedCompositeFieldContainer[ScaleRequest.Bounds]
    patience: float
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., factors: _Optional[_Iterable[float]] = ..., bounds: _Optional[_Iterable[_Union[ScaleRequest.Bounds, _Mapping]]] = ..., patience: _Optional[float] = ...) -> None: ...

class ScaleResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("tickets", "rejoins", "divide_by_active_ranks")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    REJOINS_FIELD_NUMBER: _ClassVar[int]
    DIVIDE_BY_ACTIVE_RANKS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    rejoins: _containers.RepeatedScalarFieldContainer[int]
    divide_by_active_ranks: bool
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., rejoins: _Optional[_Iterable[int]] = ..., divide_by_active_ranks: _Optional[bool] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RejoinRequest(_message.Message):
    __slots__ = ("tickets", "rejoins")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    REJOINS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    rejoins: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., rejoins: _Optional[_Iterable[int]] = ...) -> None: ...

class RejoinResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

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
    __slots__ = ("parameters", "vote")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    vote: int
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ..., vote: _Optional[int] = ...) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("id", "parameter", "is_taken_elsewhere")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    IS_TAKEN_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    id: int
    parameter: _lossd_pb2.ParameterName
    is_taken_elsewhere: bool
    def __init__(self, id: _Optional[int] = ..., parameter: _Optional[_Union[_lossd_pb2.ParameterName, _Mapping]] = ..., is_taken_elsewhere: _Optional[bool] = ...) -> None: ...

class CommitResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class AwaitHeldRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class AwaitHeldResponse(_message.Message):
    __slots__ = ("is_held",)
    IS_HELD_FIELD_NUMBER: _ClassVar[int]
    is_held: bool
    def __init__(self, is_held: _Optional[bool] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("tickets", "id")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[_lossd_pb2.Ticket]
    id: int
    def __init__(self, tickets: _Optional[_Iterable[_Union[_lossd_pb2.Ticket, _Mapping]]] = ..., id: _Optional[int] = ...) -> None: ...

class SettleResponse(_message.Message):
    __slots__ = ("parameters", "is_under_way", "vote")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    IS_UNDER_WAY_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    is_under_way: bool
    vote: int
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ..., is_under_way: _Optional[bool] = ..., vote: _Optional[int] = ...) -> None: ...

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

class SaveOnceRequest(_message.Message):
    __slots__ = ("run", "names", "seen")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    run: str
    names: _containers.RepeatedScalarFieldContainer[str]
    seen: _containers.RepeatedCompositeFieldContainer[SaveRequest.Seen]
    def __init__(self, run: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., seen: _Optional[_Iterable[_Union[SaveRequest.Seen, _Mapping]]] = ...) -> None: ...

class SaveOnceResponse(_message.Message):
    __slots__ = ("checkpoint", "parameters")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, checkpoint: _Optional[str] = ..., parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("run", "checkpoint", "only", "client", "take_over", "id", "from_run", "frozen")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    TAKE_OVER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FROM_RUN_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    run: str
    checkpoint: str
    only: _containers.RepeatedScalarFieldContainer[str]
    client: int
    take_over: bool
    id: int
    from_run: str
    frozen: bool
    def __init__(self, run: _Optional[str] = ..., checkpoint: _Optional[str] = ..., only: _Optional[_Iterable[str]] = ..., client: _Optional[int] = ..., take_over: _Optional[bool] = ..., id: _Optional[int] = ..., from_run: _Optional[str] = ..., frozen: _Optional[bool] = ...) -> None: ...

class LoadResponse(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ...) -> None: ...

class SaveInfo(_message.Message):
    __slots__ = ("checkpoint", "number", "count", "part_bytes", "is_committed", "saved")
    class PartBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PART_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_COMMITTED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    number: int
    count: int
    part_bytes: _containers.ScalarMap[int, int]
    is_committed: bool
    saved: float
    def __init__(self, checkpoint: _Optional[str] = ..., number: _Optional[int] = ..., count: _Optional[int] = ..., part_bytes: _Optional[_Mapping[int, int]] = ..., is_committed: _Optional[bool] = ..., saved: _Optional[float] = ...) -> None: ...

class BeginRequest(_message.Message):
    __slots__ = ("id", "save", "save_once", "load", "restore", "source")
    ID_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    SAVE_ONCE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    id: int
    save: SaveRequest
    save_once: SaveOnceRequest
    load: LoadRequest
    restore: RestoreRequest
    source: SaveInfo
    def __init__(self, id: _Optional[int] = ..., save: _Optional[_Union[SaveRequest, _Mapping]] = ..., save_once: _Optional[_Union[SaveOnceRequest, _Mapping]] = ..., load: _Optional[_Union[LoadRequest, _Mapping]] = ..., restore: _Optional[_Union[RestoreRequest, _Mapping]] = ..., source: _Optional[_Union[SaveInfo, _Mapping]] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("id", "save")
    ID_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    id: int
    save: SaveInfo
    def __init__(self, id: _Optional[int] = ..., save: _Optional[_Union[SaveInfo, _Mapping]] = ...) -> None: ...

class FinishRequest(_message.Message):
    __slots__ = ("id", "commit")
    ID_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    id: int
    commit: bool
    def __init__(self, id: _Optional[int] = ..., commit: _Optional[bool] = ...) -> None: ...

class TransactionResponse(_message.Message):
    __slots__ = ("parameters", "digest")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[ParameterInfo]
    digest: str
    def __init__(self, parameters: _Optional[_Iterable[_Union[ParameterInfo, _Mapping]]] = ..., digest: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("run", "checkpoint")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    run: str
    checkpoint: str
    def __init__(self, run: _Optional[str] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ("checkpoints", "saves", "is_saving")
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    IS_SAVING_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[CheckpointInfo]
    saves: _containers.RepeatedCompositeFieldContainer[SaveInfo]
    is_saving: bool
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[CheckpointInfo, _Mapping]]] = ..., saves: _Optional[_Iterable[_Union[SaveInfo, _Mapping]]] = ..., is_saving: _Optional[bool] = ...) -> None: ...

class DeleteCheckpointRequest(_message.Message):
    __slots__ = ("run", "checkpoint", "abandoned")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    run: str
    checkpoint: str
    abandoned: int
    def __init__(self, run: _Optional[str] = ..., checkpoint: _Optional[str] = ..., abandoned: _Optional[int] = ...) -> None: ...

class DeleteCheckpointResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: _Optional[bool] = ...) -> None: ...
