"""The bodies that only the HTTP API uses. The run's own are in `localsgd_common.status`."""

import shlex
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from localsgd_common.hub import QueueState
from localsgd_common.limits import MAX_LOCAL_STEPS
from localsgd_common.status import Event, Metrics, WorstClient

LARGEST = 2**53
"""The largest whole number that every JSON reader holds exactly."""
Round = Annotated[int, Field(ge=0, le=LARGEST)]
Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: int | None = Field(description="The `after` of the next page; null on the last one.")


class Liveness(BaseModel):
    status: Literal["ok"] = "ok"


class Refusal(BaseModel):
    """Why a request was not carried out."""

    detail: str


class Change(BaseModel):
    """Settings for the rounds that have not begun. One that is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", strict=True)

    rounds: Annotated[int, Field(ge=1, le=10**9)] | None = None
    local_steps: Annotated[int, Field(ge=1, le=MAX_LOCAL_STEPS)] | Literal["auto"] | None = None
    config: dict[str, JsonValue] | None = Field(
        default=None, description="Values to set in the run's `config`. Other names keep theirs."
    )


def quoted_folder(directory: Path) -> str:
    return shlex.quote(str(directory.absolute()))


class RunIdentity(BaseModel):
    """What is being served."""

    folder: str = Field(description="The run's folder, quoted for a shell.")
    steerable: bool = Field(description="False if it is only read, with no coordinator behind it.")
    name: str | None = Field(default=None, description="Its name, if it is one of a hub's runs.")
    queue_state: QueueState | None = None


class CurveQuery(BaseModel):
    first: Round = 0
    last: Round = LARGEST
    client: list[str] = Field(default=[], max_length=16, description="Whose own values to add.")
    rounds_from: Round = Field(default=0, description="Leave out the points before this round.")
    evaluations_from: Round = Field(default=0, description="Likewise for evaluations.")


class CurvePoint(BaseModel):
    round: int
    metrics: Metrics
    sites: int = Field(description="How many sites the run had then.")
    covered: dict[str, int] = Field(description="How many of them gave each metric a finite value.")
    clients: dict[str, Metrics] = Field(description="The clients that were asked for.")


class RoundPoint(CurvePoint):
    counted: int = Field(description="How many sites' updates counted.")
    local_steps: int
    drift: float | None
    heterogeneity: float | None


class EvaluationPoint(CurvePoint):
    central: list[str] = Field(description="Metrics that `on_round` gave, and not the sites.")
    worst: dict[str, WorstClient]


class Curves(BaseModel):
    """An even sample of the history, which ends with the newest point in its range."""

    every: int = Field(description="Rounds between points.")
    rounds: list[RoundPoint]
    evaluations: list[EvaluationPoint]


class Phases(BaseModel):
    """Seconds."""

    computing: float = 0
    transferring: float = 0
    waiting: float = 0


class Lane(BaseModel):
    """One client's time in the rounds of a timeline."""

    name: str
    rounds: dict[int, Phases] = {}
    missed: list[int] = Field(default=[], description="Rounds in which it was missing or rejected.")


class Holdup(BaseModel):
    """The sites that hold the run up, if any do."""

    slow: dict[str, float] = Field(
        default={}, description="Each one's time over a typical site's, slowest first."
    )
    saving: float = Field(
        default=0, description="The share of a round that they would save at the others' pace."
    )


class Timeline(BaseModel):
    """Where the time of the latest rounds went."""

    rounds: dict[int, float] = Field(description="Each round's length in seconds.")
    total: Phases = Field(description="Summed over all clients.")
    clients: int
    lanes: list[Lane] = Field(description="The clients that held these rounds up most, in order.")
    holdup: Holdup
    summary: str = Field(description="Who is slow and who misses rounds, in words.")


class RecentEvents(BaseModel):
    """Newest first. The groups are apart so that a thousand joins cannot hide one fault."""

    faults: list[Event]
    decisions: list[Event]
    others: list[Event]
