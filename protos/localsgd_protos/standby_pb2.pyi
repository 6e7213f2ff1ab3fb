from localsgd_protos import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SiteState(_message.Message):
    __slots__ = ("protocol", "instance", "tasks", "run_id", "turn", "activity", "reason", "restarts")
    class Activity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        IDLE: _ClassVar[SiteState.Activity]
        ASKING: _ClassVar[SiteState.Activity]
        RUNNING: _ClassVar[SiteState.Activity]
        DECLINED: _ClassVar[SiteState.Activity]
        FAILED: _ClassVar[SiteState.Activity]
        EXITED: _ClassVar[SiteState.Activity]
    IDLE: SiteState.Activity
    ASKING: SiteState.Activity
    RUNNING: SiteState.Activity
    DECLINED: SiteState.Activity
    FAILED: SiteState.Activity
    EXITED: SiteState.Activity
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    instance: int
    tasks: _containers.RepeatedScalarFieldContainer[str]
    run_id: str
    turn: str
    activity: SiteState.Activity
    reason: str
    restarts: int
    def __init__(self, protocol: _Optional[int] = ..., instance: _Optional[int] = ..., tasks: _Optional[_Iterable[str]] = ..., run_id: _Optional[str] = ..., turn: _Optional[str] = ..., activity: _Optional[_Union[SiteState.Activity, str]] = ..., reason: _Optional[str] = ..., restarts: _Optional[int] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("offer", "outcome", "outcome_of", "reason")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Notice.Outcome]
        FINISHED: _ClassVar[Notice.Outcome]
        STOPPED: _ClassVar[Notice.Outcome]
    NONE: Notice.Outcome
    FINISHED: Notice.Outcome
    STOPPED: Notice.Outcome
    OFFER_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_OF_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    outcome: Notice.Outcome
    outcome_of: str
    reason: str
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., outcome: _Optional[_Union[Notice.Outcome, str]] = ..., outcome_of: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("turn", "name", "task", "run")
    TURN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    turn: str
    name: str
    task: str
    run: _training_pb2.Welcome
    def __init__(self, turn: _Optional[str] = ..., name: _Optional[str] = ..., task: _Optional[str] = ..., run: _Optional[_Union[_training_pb2.Welcome, _Mapping]] = ...) -> None: ...
