from localsgd_protos import secure_pb2 as _secure_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Protocol(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTOCOL_UNSPECIFIED: _ClassVar[Protocol]
    PROTOCOL_VERSION: _ClassVar[Protocol]
PROTOCOL_UNSPECIFIED: Protocol
PROTOCOL_VERSION: Protocol

class ClientMessage(_message.Message):
    __slots__ = ("data", "checksum", "hello", "join", "report", "leave", "pong", "lane")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    checksum: int
    hello: Hello
    join: Join
    report: Report
    leave: bool
    pong: bool
    lane: int
    def __init__(self, data: _Optional[bytes] = ..., checksum: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., leave: bool = ..., pong: bool = ..., lane: _Optional[int] = ...) -> None: ...

class ServerMessage(_message.Message):
    __slots__ = ("data", "checksum", "welcome", "joined", "start", "rejected", "end", "ping", "wanted", "waiting", "sum", "go", "lane")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    GO_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    checksum: int
    welcome: Welcome
    joined: bool
    start: Start
    rejected: Rejected
    end: End
    ping: bool
    wanted: Wanted
    waiting: str
    sum: _secure_pb2.SumRequest
    go: bool
    lane: int
    def __init__(self, data: _Optional[bytes] = ..., checksum: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., joined: bool = ..., start: _Optional[_Union[Start, _Mapping]] = ..., rejected: _Optional[_Union[Rejected, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., ping: bool = ..., wanted: _Optional[_Union[Wanted, _Mapping]] = ..., waiting: _Optional[str] = ..., sum: _Optional[_Union[_secure_pb2.SumRequest, _Mapping]] = ..., go: bool = ..., lane: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "instance")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    instance: int
    def __init__(self, protocol: _Optional[int] = ..., instance: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("run_id", "private", "compression", "top_k", "sections", "narrow_sections", "correction", "config", "frozen_stay", "rounds", "local_steps", "local_epochs", "secure_sites", "quorum", "round_seconds", "target", "dictionary")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    NARROW_SECTIONS_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    FROZEN_STAY_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    SECURE_SITES_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    ROUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DICTIONARY_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    private: _containers.RepeatedScalarFieldContainer[str]
    compression: str
    top_k: float
    sections: _containers.RepeatedScalarFieldContainer[str]
    narrow_sections: bool
    correction: str
    config: str
    frozen_stay: bool
    rounds: int
    local_steps: int
    local_epochs: int
    secure_sites: int
    quorum: int
    round_seconds: float
    target: str
    dictionary: str
    def __init__(self, run_id: _Optional[str] = ..., private: _Optional[_Iterable[str]] = ..., compression: _Optional[str] = ..., top_k: _Optional[float] = ..., sections: _Optional[_Iterable[str]] = ..., narrow_sections: bool = ..., correction: _Optional[str] = ..., config: _Optional[str] = ..., frozen_stay: bool = ..., rounds: _Optional[int] = ..., local_steps: _Optional[int] = ..., local_epochs: _Optional[int] = ..., secure_sites: _Optional[int] = ..., quorum: _Optional[int] = ..., round_seconds: _Optional[float] = ..., target: _Optional[str] = ..., dictionary: _Optional[str] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "kind", "ties", "digest")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[TensorSpec.Kind]
        PARAMETER: _ClassVar[TensorSpec.Kind]
        BUFFER: _ClassVar[TensorSpec.Kind]
        FROZEN: _ClassVar[TensorSpec.Kind]
    KIND_UNSPECIFIED: TensorSpec.Kind
    PARAMETER: TensorSpec.Kind
    BUFFER: TensorSpec.Kind
    FROZEN: TensorSpec.Kind
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TIES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    kind: TensorSpec.Kind
    ties: _containers.RepeatedScalarFieldContainer[str]
    digest: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., kind: _Optional[_Union[TensorSpec.Kind, str]] = ..., ties: _Optional[_Iterable[str]] = ..., digest: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("tensors", "frozen_stay")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_STAY_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    frozen_stay: bool
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., frozen_stay: bool = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("layout", "examples", "device", "plain_rate", "evaluates", "spent", "min_sites", "holds", "ticket", "partial_version", "partial_patch", "partial_chunks", "stepping", "upload_id")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PLAIN_RATE_FIELD_NUMBER: _ClassVar[int]
    EVALUATES_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    MIN_SITES_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_PATCH_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    STEPPING_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    layout: Layout
    examples: int
    device: str
    plain_rate: float
    evaluates: bool
    spent: Spent
    min_sites: int
    holds: int
    ticket: int
    partial_version: int
    partial_patch: bool
    partial_chunks: int
    stepping: bool
    upload_id: int
    def __init__(self, layout: _Optional[_Union[Layout, _Mapping]] = ..., examples: _Optional[int] = ..., device: _Optional[str] = ..., plain_rate: _Optional[float] = ..., evaluates: bool = ..., spent: _Optional[_Union[Spent, _Mapping]] = ..., min_sites: _Optional[int] = ..., holds: _Optional[int] = ..., ticket: _Optional[int] = ..., partial_version: _Optional[int] = ..., partial_patch: bool = ..., partial_chunks: _Optional[int] = ..., stepping: bool = ..., upload_id: _Optional[int] = ...) -> None: ...

class Spent(_message.Message):
    __slots__ = ("epsilon", "delta", "exhausted")
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    EXHAUSTED_FIELD_NUMBER: _ClassVar[int]
    epsilon: float
    delta: float
    exhausted: bool
    def __init__(self, epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., exhausted: bool = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("upload_id", "upload_chunks")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    upload_id: int
    upload_chunks: int
    def __init__(self, upload_id: _Optional[int] = ..., upload_chunks: _Optional[int] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("task", "round", "rounds", "local_steps", "local_epochs", "seconds", "steps_before", "epochs_before", "evaluate", "config", "rollbacks", "sound_round", "sections", "correction", "proximal", "lean_scale", "rebuild_controls", "control_strength", "control_gain", "spare_unreached", "global_batch_norm", "absent_share", "question", "drop_momentum", "next", "forecast")
    class Task(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TRAIN: _ClassVar[Plan.Task]
        SEND_WEIGHTS: _ClassVar[Plan.Task]
        EVALUATE: _ClassVar[Plan.Task]
        FINISH: _ClassVar[Plan.Task]
    TRAIN: Plan.Task
    SEND_WEIGHTS: Plan.Task
    EVALUATE: Plan.Task
    FINISH: Plan.Task
    TASK_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    ROLLBACKS_FIELD_NUMBER: _ClassVar[int]
    SOUND_ROUND_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    PROXIMAL_FIELD_NUMBER: _ClassVar[int]
    LEAN_SCALE_FIELD_NUMBER: _ClassVar[int]
    REBUILD_CONTROLS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_STRENGTH_FIELD_NUMBER: _ClassVar[int]
    CONTROL_GAIN_FIELD_NUMBER: _ClassVar[int]
    SPARE_UNREACHED_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_NORM_FIELD_NUMBER: _ClassVar[int]
    ABSENT_SHARE_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    DROP_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    FORECAST_FIELD_NUMBER: _ClassVar[int]
    task: Plan.Task
    round: int
    rounds: int
    local_steps: int
    local_epochs: int
    seconds: float
    steps_before: int
    epochs_before: int
    evaluate: bool
    config: str
    rollbacks: int
    sound_round: int
    sections: _containers.RepeatedScalarFieldContainer[str]
    correction: str
    proximal: float
    lean_scale: float
    rebuild_controls: bool
    control_strength: float
    control_gain: float
    spare_unreached: bool
    global_batch_norm: bool
    absent_share: float
    question: str
    drop_momentum: bool
    next: Plan
    forecast: Forecast
    def __init__(self, task: _Optional[_Union[Plan.Task, str]] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., local_steps: _Optional[int] = ..., local_epochs: _Optional[int] = ..., seconds: _Optional[float] = ..., steps_before: _Optional[int] = ..., epochs_before: _Optional[int] = ..., evaluate: bool = ..., config: _Optional[str] = ..., rollbacks: _Optional[int] = ..., sound_round: _Optional[int] = ..., sections: _Optional[_Iterable[str]] = ..., correction: _Optional[str] = ..., proximal: _Optional[float] = ..., lean_scale: _Optional[float] = ..., rebuild_controls: bool = ..., control_strength: _Optional[float] = ..., control_gain: _Optional[float] = ..., spare_unreached: bool = ..., global_batch_norm: bool = ..., absent_share: _Optional[float] = ..., question: _Optional[str] = ..., drop_momentum: bool = ..., next: _Optional[_Union[Plan, _Mapping]] = ..., forecast: _Optional[_Union[Forecast, _Mapping]] = ...) -> None: ...

class Forecast(_message.Message):
    __slots__ = ("change", "last_change", "last_step")
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    LAST_CHANGE_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    change: float
    last_change: float
    last_step: float
    def __init__(self, change: _Optional[float] = ..., last_change: _Optional[float] = ..., last_step: _Optional[float] = ...) -> None: ...

class Patch(_message.Message):
    __slots__ = ("version", "sections")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    version: int
    sections: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., sections: _Optional[_Iterable[str]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("plan", "ticket", "version", "transfer", "patch_sections", "blank_sections", "first_chunk", "earlier_patches", "counted_round", "control_round", "counted_steps", "best_round")
    class Transfer(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOTHING: _ClassVar[Start.Transfer]
        SNAPSHOT: _ClassVar[Start.Transfer]
        PATCH: _ClassVar[Start.Transfer]
    NOTHING: Start.Transfer
    SNAPSHOT: Start.Transfer
    PATCH: Start.Transfer
    PLAN_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PATCH_SECTIONS_FIELD_NUMBER: _ClassVar[int]
    BLANK_SECTIONS_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    EARLIER_PATCHES_FIELD_NUMBER: _ClassVar[int]
    COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    CONTROL_ROUND_FIELD_NUMBER: _ClassVar[int]
    COUNTED_STEPS_FIELD_NUMBER: _ClassVar[int]
    BEST_ROUND_FIELD_NUMBER: _ClassVar[int]
    plan: Plan
    ticket: int
    version: int
    transfer: Start.Transfer
    patch_sections: _containers.RepeatedScalarFieldContainer[str]
    blank_sections: bool
    first_chunk: int
    earlier_patches: _containers.RepeatedCompositeFieldContainer[Patch]
    counted_round: int
    control_round: int
    counted_steps: int
    best_round: int
    def __init__(self, plan: _Optional[_Union[Plan, _Mapping]] = ..., ticket: _Optional[int] = ..., version: _Optional[int] = ..., transfer: _Optional[_Union[Start.Transfer, str]] = ..., patch_sections: _Optional[_Iterable[str]] = ..., blank_sections: bool = ..., first_chunk: _Optional[int] = ..., earlier_patches: _Optional[_Iterable[_Union[Patch, _Mapping]]] = ..., counted_round: _Optional[int] = ..., control_round: _Optional[int] = ..., counted_steps: _Optional[int] = ..., best_round: _Optional[int] = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ("name", "value", "hidden")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    hidden: bool
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ..., hidden: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("ticket", "upload_id", "total_bytes", "first_chunk", "steps", "step_sum", "plain_sgd", "control_lost", "correction_norm_squared", "compute_seconds", "download_seconds", "overlapped_seconds", "metrics", "evaluation", "evaluation_examples", "peak_rate", "effort", "gradient_scale", "idle", "spent", "noise_squared", "fault", "sum", "sums", "mask_key", "masked_answer")
    class SumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Vector
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Vector, _Mapping]] = ...) -> None: ...
    TICKET_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEP_SUM_FIELD_NUMBER: _ClassVar[int]
    PLAIN_SGD_FIELD_NUMBER: _ClassVar[int]
    CONTROL_LOST_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_NORM_SQUARED_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OVERLAPPED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    PEAK_RATE_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_SCALE_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    NOISE_SQUARED_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    MASK_KEY_FIELD_NUMBER: _ClassVar[int]
    MASKED_ANSWER_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    upload_id: int
    total_bytes: int
    first_chunk: int
    steps: int
    step_sum: float
    plain_sgd: bool
    control_lost: bool
    correction_norm_squared: float
    compute_seconds: float
    download_seconds: float
    overlapped_seconds: float
    metrics: _containers.RepeatedCompositeFieldContainer[Metric]
    evaluation: _containers.RepeatedCompositeFieldContainer[Metric]
    evaluation_examples: int
    peak_rate: float
    effort: float
    gradient_scale: float
    idle: _containers.RepeatedScalarFieldContainer[int]
    spent: Spent
    noise_squared: float
    fault: str
    sum: _secure_pb2.SumReply
    sums: _containers.MessageMap[str, Vector]
    mask_key: bytes
    masked_answer: bytes
    def __init__(self, ticket: _Optional[int] = ..., upload_id: _Optional[int] = ..., total_bytes: _Optional[int] = ..., first_chunk: _Optional[int] = ..., steps: _Optional[int] = ..., step_sum: _Optional[float] = ..., plain_sgd: bool = ..., control_lost: bool = ..., correction_norm_squared: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., download_seconds: _Optional[float] = ..., overlapped_seconds: _Optional[float] = ..., metrics: _Optional[_Iterable[_Union[Metric, _Mapping]]] = ..., evaluation: _Optional[_Iterable[_Union[Metric, _Mapping]]] = ..., evaluation_examples: _Optional[int] = ..., peak_rate: _Optional[float] = ..., effort: _Optional[float] = ..., gradient_scale: _Optional[float] = ..., idle: _Optional[_Iterable[int]] = ..., spent: _Optional[_Union[Spent, _Mapping]] = ..., noise_squared: _Optional[float] = ..., fault: _Optional[str] = ..., sum: _Optional[_Union[_secure_pb2.SumReply, _Mapping]] = ..., sums: _Optional[_Mapping[str, Vector]] = ..., mask_key: _Optional[bytes] = ..., masked_answer: _Optional[bytes] = ...) -> None: ...

class Vector(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class Rejected(_message.Message):
    __slots__ = ("upload_id", "reason", "diverged")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    upload_id: int
    reason: str
    diverged: bool
    def __init__(self, upload_id: _Optional[int] = ..., reason: _Optional[str] = ..., diverged: bool = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("cause", "reason", "best_round", "incomplete")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FINISHED: _ClassVar[End.Cause]
        FAILED: _ClassVar[End.Cause]
        MODEL_REFUSED: _ClassVar[End.Cause]
        ACCESS_REFUSED: _ClassVar[End.Cause]
        PROTOCOL_BROKEN: _ClassVar[End.Cause]
    FINISHED: End.Cause
    FAILED: End.Cause
    MODEL_REFUSED: End.Cause
    ACCESS_REFUSED: End.Cause
    PROTOCOL_BROKEN: End.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    BEST_ROUND_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    cause: End.Cause
    reason: str
    best_round: int
    incomplete: bool
    def __init__(self, cause: _Optional[_Union[End.Cause, str]] = ..., reason: _Optional[str] = ..., best_round: _Optional[int] = ..., incomplete: bool = ...) -> None: ...
