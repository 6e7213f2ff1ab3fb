from localsgd_protos import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TargetRequest(_message.Message):
    __slots__ = ("protocol",)
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    def __init__(self, protocol: _Optional[int] = ...) -> None: ...

class TargetReply(_message.Message):
    __slots__ = ("target", "protocol", "dictionary_json", "run")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    DICTIONARY_JSON_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    target: str
    protocol: int
    dictionary_json: str
    run: _training_pb2.Welcome
    def __init__(self, target: _Optional[str] = ..., protocol: _Optional[int] = ..., dictionary_json: _Optional[str] = ..., run: _Optional[_Union[_training_pb2.Welcome, _Mapping]] = ...) -> None: ...

class SummaryRequest(_message.Message):
    __slots__ = ("summary_json", "protocol")
    SUMMARY_JSON_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    summary_json: str
    protocol: int
    def __init__(self, summary_json: _Optional[str] = ..., protocol: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("waiting_reason", "refusal", "agreement")
    WAITING_REASON_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    waiting_reason: str
    refusal: str
    agreement: Agreement
    def __init__(self, waiting_reason: _Optional[str] = ..., refusal: _Optional[str] = ..., agreement: _Optional[_Union[Agreement, _Mapping]] = ...) -> None: ...

class Agreement(_message.Message):
    __slots__ = ("card_json", "recipe_json", "warnings", "unprotected")
    CARD_JSON_FIELD_NUMBER: _ClassVar[int]
    RECIPE_JSON_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    UNPROTECTED_FIELD_NUMBER: _ClassVar[int]
    card_json: str
    recipe_json: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    unprotected: bool
    def __init__(self, card_json: _Optional[str] = ..., recipe_json: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ..., unprotected: bool = ...) -> None: ...
