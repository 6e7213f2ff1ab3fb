"""What a round hands to the learner: the updates that count, and who sent none."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from localsgd_common.model.layout import BUFFER, PARAMETER
from localsgd_protos import training_pb2 as pb


class Payload(Protocol):
    """The bytes of one update."""

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        """Return these bytes as values. They are valid until this thread's next read."""


@dataclass(slots=True)
class SquaredLengths:
    """How far an update lies from the model that its round began with, in each of its parts."""

    parameters: float = 0.0
    buffers: float = 0.0
    sections: float = 0.0

    def add(self, kind: int, square: float) -> None:
        """Count in a piece of this kind."""
        if kind == PARAMETER:
            self.parameters += square
        elif kind == BUFFER:
            self.buffers += square
        else:
            self.sections += square


@dataclass(frozen=True)
class Update:
    """One site's whole, checked answer to a round."""

    name: str
    examples: int
    report: pb.Report
    payload: Payload
    lengths: SquaredLengths
    upload_seconds: float = 0.0
    bytes_down: int = 0


@dataclass(frozen=True)
class Turnout:
    """What became of the sites that a round asked. Everything is in name order."""

    counted: list[str]
    missing: list[str]
    rejected: dict[str, str]
    """Why each refused update was refused, by sender."""
    diverged: list[str]
    """Those of `rejected` whose update was wild or not finite, rather than damaged on the way."""
