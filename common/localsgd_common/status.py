"""What a run reports about itself: the schema of `/status`, `/rounds` and the stored history."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

RunState = Literal["waiting", "training", "paused", "stopping", "finished", "failed"]
ClientState = Literal[
    "idle", "downloading", "training", "uploading", "reported", "late", "lost", "left", "excluded",
    "finished",
]  # fmt: skip
ABSENT_STATES = ("lost", "excluded", "late", "left")
EventKind = Literal[
    "started", "resumed", "invited", "joined", "left", "lost", "late", "refused", "revoked",
    "rejected", "storage", "control", "decision", "rollback", "finished", "failed",
]  # fmt: skip

# A value that is not finite is None, so that every report is valid JSON.
Metrics = dict[str, float | None]
Summed = Annotated[
    dict[str, list[str]],
    Field(description="For each site, its metrics that only a secure sum holds."),
]
LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|(\b|_)(r?mse|mae|mape|nll|ppl|wer|cer|err|brier|gap)(\b|_)",
    re.I,
)


def metric_sign(metric: str, mode: str | None = None) -> int:
    """Return 1 if a metric should rise and −1 if it should fall: by `mode`, or else by its name."""
    falls = mode == "min" if mode else LOWER_IS_BETTER.search(metric)
    return -1 if falls else 1


def sites_behind(metric: str, by_site: Mapping[str, Metrics], summed: Summed) -> set[str]:
    """Return the sites that gave a finite value of a metric, openly or into a secure sum."""
    openly = {name for name, metrics in by_site.items() if metrics.get(metric) is not None}
    return openly.union(name for name, metrics in summed.items() if metric in metrics)


class ClientRound(BaseModel):
    """One client's part in one round."""

    name: str
    weight: float = Field(description="Its share of the average; a round's shares sum to 1.")
    steps: int
    compute_seconds: float
    timed_itself: bool = Field(
        default=True, description="If not, as under privacy, `compute_seconds` include transfer."
    )
    overlapped_seconds: float = Field(
        default=0.0, description="Under `overlap`, the computing done before the model came."
    )
    transfer_seconds: float
    wait_seconds: float = Field(description="Time spent waiting for the others and the commit.")
    bytes_up: int
    bytes_down: int
    update_norm: float | None = Field(
        description="The length of its change to the parameters; null under secure aggregation."
    )
    alignment: float | None = Field(description="Cosine between its update and the mean update.")
    metrics: Metrics = Field(description="The mean over the round of what it logged.")


class RoundRecord(BaseModel):
    """One committed round."""

    round: int
    finished_at: float = Field(description="Seconds since the Unix epoch.")
    seconds: float
    local_steps: int
    site_rate: float = Field(
        default=0.0, description="The sites' mean learning rate; 0 if unknown."
    )
    correction: str = Field(description="`none`, `proximal` or `control`.")
    correction_strength: float = Field(
        default=0.0, description="The share of c − c_m that was applied."
    )
    outer_momentum: float
    outer_lr: float = 1.0
    clients: list[ClientRound]
    missing: list[str] = Field(description="Clients that were asked and did not report.")
    rejected: dict[str, str] = Field(description="Why each refused update was refused, by sender.")
    sites: int = Field(default=0, description="How many sites the run had then; 0 if not recorded.")
    metrics: Metrics = Field(description="The weighted mean of what the clients logged.")
    summed: Summed = {}
    config: dict[str, JsonValue] = Field(default={}, description="The `config` that sites had.")
    update_norm: float = Field(description="The length of the mean update.")
    slope_left: float | None = Field(
        default=None,
        description="Under `auto`, the share of the slope along its last step that remains.",
    )
    drift: float = Field(description="Mean squared distance of the clients from their average.")
    noise: float = Field(
        default=0.0, description="What differential privacy added to that, and `drift` leaves out."
    )
    heterogeneity: float | None = Field(description="The estimate of σ_f².")
    heterogeneity_biased: bool = Field(description="True unless control variates measured it.")
    advice: str | None = None
    decision: str | None = Field(
        default=None, description="What changed by itself after it, and why."
    )


class WorstClient(BaseModel):
    name: str
    value: float


class Evaluation(BaseModel):
    """How the global model after `round` does on held-out data."""

    round: int
    metrics: Metrics = Field(description="The weighted mean over clients, and central metrics.")
    clients: dict[str, Metrics]
    summed: Summed = {}
    worst: dict[str, WorstClient] = Field(description="The worst client, by metric.")
    absent: list[str] = Field(default=[], description="Sites that evaluate, but did not this time.")
    central: list[str] = Field(default=[], description="The metrics that `on_round` gave.")
    sites: int = Field(default=0, description="How many sites the run had then; 0 if not recorded.")


class Coverage(BaseModel):
    """Which sites stand behind an overall figure."""

    sites: int = Field(description="How many gave a finite value.")
    of: int = Field(description="How many sites the run has.")
    absent: list[str] = Field(description="The first 20 of the others, by name.")


class Event(BaseModel):
    """Something that an operator may want to look up later."""

    id: int = 0
    time: float
    kind: EventKind
    client: str | None
    message: str


class ClientStatus(BaseModel):
    name: str
    state: ClientState
    device: str
    examples: int
    last_round: int = Field(description="The last round in which its update counted.")
    rounds_missed: int = Field(default=0, description="Rounds that closed without it.")
    bytes_up: int
    bytes_down: int
    progress: float | None = Field(
        default=None, description="The share done of a transfer under way."
    )
    epsilon: float | None = Field(
        default=None, description="The ε that its data has spent, if it has differential privacy."
    )
    delta: float | None = Field(default=None, description="The δ that goes with `epsilon`.")


class Status(BaseModel):
    """The run at this moment."""

    state: RunState
    reason: str
    round: int = Field(description="Committed rounds.")
    rounds: int
    local_steps: int
    round_length: Literal["steps", "auto", "epochs", "seconds"] = Field(
        default="steps",
        description="What sets H. Unless `steps`, `local_steps` is its latest value.",
    )
    algorithm: str
    secure_aggregation: bool = Field(
        default=False, description="The coordinator sees only sums of updates."
    )
    run_id: str = Field(default="", description="Tells this run from another on the same port.")
    rollbacks: int = Field(default=0, description="How often the run has gone back.")
    config: dict[str, JsonValue] = {}
    metrics: Metrics = Field(description="The latest value of each metric.")
    metric: str | None = Field(default=None, description="The one that picks the best model.")
    coverage: dict[str, Coverage] = Field(
        default={}, description="The sites behind each of `metrics`. Central metrics have none."
    )
    evaluation: Evaluation | None = None
    best_round: int | None = None
    complete_round: int | None = Field(
        default=None, description="The last round that had every site."
    )
    kept_rounds: list[int] = Field(default=[], description="Where `rollback` can go.")
    heterogeneity: float | None = Field(default=None, description="The estimate of σ_f².")
    heterogeneity_biased: bool = True
    drift: float | None = None
    advice: str | None = None
    decision: str | None = Field(default=None, description="The last automatic change, and why.")
    in_force: list[str] = Field(
        default=[], description="One sentence for each choice of `auto` that holds now, with why."
    )
    round_seconds: float | None = Field(
        default=None, description="A moving average of recent rounds."
    )
    estimated_finish: float | None = Field(
        default=None, description="Seconds since the Unix epoch."
    )
    model_bytes: int | None = Field(default=None, description="The size of what trains.")
    clients: list[ClientStatus]
