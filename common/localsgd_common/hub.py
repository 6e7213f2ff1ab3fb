"""What operators give a hub and get from it: the schema of `submit`, `runs` and their routes."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from localsgd_common.limits import MAX_CLIENTS

QueueState = Literal["queued", "running", "finished", "failed", "cancelled"]
Activity = Literal["offline", "idle", "asking", "running", "declined", "failed", "exited"]


class Submission(BaseModel):
    """A run for the queue, or with `sweep` several."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field(description="Names its folder. A sweep's runs are NAME-1, NAME-2 and so on.")
    settings: dict[str, JsonValue] = Field(
        default={}, description="Settings of `localsgd server`, with `config` among them."
    )
    sites: Annotated[list[str], Field(max_length=MAX_CLIENTS)] = Field(
        default=[], description="Who takes part. Default: all who have an invite now."
    )
    site_task: str = Field(default="", description="Which of its tasks each site starts.")
    init_from: str | None = Field(
        default=None,
        description="Begin with the final model of this run of the hub; NAME:best takes its best.",
    )
    evaluate: bool = Field(default=False, description="Only evaluate the initial model.")
    sweep: dict[str, list[JsonValue]] = Field(
        default={},
        description="Values for settings, or for `config.NAME`. Each combination is one run.",
    )
    resume: bool = Field(
        default=False, description="Queue a run or a sweep again, with these settings changed."
    )


class QueuedRun(BaseModel):
    """One run of a hub, before, during or after its turn."""

    model_config = ConfigDict(frozen=True)

    name: str
    state: QueueState
    reason: str = Field(default="", description="Why it waits, or how it ended.")
    run_id: str
    position: int = Field(description="Runs take their turns in this order.")
    settings: dict[str, JsonValue] = Field(description="Those that were given.")
    sites: list[str]
    site_task: str = ""
    init_from: str | None = None
    sweep: str | None = Field(default=None, description="The name of the sweep that it is from.")
    varied: dict[str, JsonValue] = Field(default={}, description="Its values in that sweep.")
    turns: int = Field(default=0, description="How often the hub has taken it up.")
    submitted_at: float = Field(description="Seconds since the Unix epoch.")
    began_at: float | None = None
    ended_at: float | None = None
    round: int = Field(default=0, description="Committed rounds, at most a second out of date.")
    rounds: int = 0
    incomplete: bool = Field(default=False, description="It finished without some site.")
    best_round: int | None = None
    metric: str | None = Field(default=None, description="The one that picks the best model.")
    metrics: dict[str, float | None] = Field(default={}, description="The latest of each.")

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")


class StandingSite(BaseModel):
    """An invited site, and what its `localsgd site` last said."""

    name: str
    activity: Activity
    tasks: list[str] = []
    reason: str = ""
    restarts: int = 0


class HubStatus(BaseModel):
    """A hub at this moment."""

    folder: str = Field(description="The hub's folder, quoted for a shell.")
    steerable: bool = Field(description="False if it is only read, with no hub behind it.")
    reason: str = Field(default="", description="Why it is not working, if it is not.")
    runs: dict[QueueState, int] = Field(description="How many are in each state.")
    running: QueuedRun | None = Field(description="The run whose turn it is.")
    sites: list[StandingSite]
