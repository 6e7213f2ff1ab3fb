"""Every setting, in groups. Each field is a TOML key, a flag and a `LOCALSGD_*` variable."""

import json
import re
import tomllib
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from localsgd_common.limits import (
    CLIENT_NAME,
    MAX_CLIENTS,
    MAX_CONFIG_BYTES,
    MAX_LOCAL_STEPS,
    MIN_SECURE_SITES,
)
from localsgd_common.settings.algorithms import ALGORITHMS, OuterName
from localsgd_common.settings.codecs import CODECS

if TYPE_CHECKING:
    AlgorithmName = str
    CompressionName = str
else:
    AlgorithmName = Literal[*ALGORITHMS, "fedavg"]
    CompressionName = Literal[*CODECS]
AggregateName = Literal["mean", "median", "trimmed-mean", "clipped-mean"]
ClientCount = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
StepCount = Annotated[int, Field(ge=1, le=MAX_LOCAL_STEPS)]
Positive = Annotated[float, Field(gt=0)]
SiteName = Annotated[str, Field(pattern=f"^{CLIENT_NAME.pattern}$")]


class Lifetime(Enum):
    """What becomes of a setting when a run is resumed."""

    REMEMBERED = ""
    """It keeps its value unless another is given. A field without a mark is of this kind."""
    FIXED = "fixed"
    """Stored state, here or at the sites, would mean something else under another value."""
    FIXED_BY_BEST = "fixed once there is a best model"
    PER_START = "per start"
    """It returns to its default, so that leaving `insecure` out turns it off again."""


_, FIXED, FIXED_BY_BEST, PER_START = Lifetime


class _Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class SiteSettings(_Group):
    """Sites"""

    clients: ClientCount = 2
    """How many clients must join before round 1."""
    min_clients: ClientCount | None = None
    """How many updates a round needs. Default: more than half of those expected."""
    required: tuple[SiteName, ...] = ()
    """Names of sites that no round may go without."""
    clients_per_round: ClientCount | None = None
    """Ask a seeded sample of this many clients each round. Default: all."""
    weighting: Annotated[Literal["examples", "equal"], FIXED] = "examples"
    """Weigh clients by their examples, which aims at the pooled optimum, or equally."""
    max_weight: Annotated[float, Field(gt=0.5, le=1)] = 0.99
    """Refuse a site whose `examples` would give it more than this share of the weight."""
    round_timeout: Positive | None = None
    """Seconds after which a connected client is left out. Default: from the others' times."""
    grace: Positive = 5.0
    """Seconds that a round waits for a lost client to come back."""

    @field_validator("required", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        return text.replace(",", " ").split() if isinstance(text, str) else text


class RoundSettings(_Group):
    """Rounds"""

    rounds: Annotated[int, Field(ge=0, le=10**9)] = 100
    """Rounds to train. Raise it to extend a finished run; 0 only evaluates `init`."""
    local_steps: StepCount | Literal["auto"] = 20
    """H, the optimizer steps between averages, or `auto`."""
    local_epochs: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """Make a round this many passes over each site's own loader, in place of H."""
    round_seconds: Positive | None = None
    """Let each client step for this long, in place of a fixed H."""
    overlap: bool = False
    """Let sites take the next round's steps while their updates travel."""
    config: dict[str, JsonValue] = {}
    """Plain values for the sites' own code, as in `--config lr=3e-4`."""
    seed: Annotated[int, Field(ge=0, lt=2**63), FIXED] = 0
    """Seeds client sampling and no-code models."""

    @field_validator("config", mode="before")
    @classmethod
    def _read_pairs(cls, value: object) -> object:
        """A flag or a variable gives NAME=VALUE, where VALUE is TOML or else plain text."""
        if isinstance(value, str):
            try:
                return tomllib.loads(f"table = {{{value}}}")["table"]
            except tomllib.TOMLDecodeError:
                value = value.split(",")
        return dict(map(_read_pair, value)) if isinstance(value, list) else value

    @field_validator("config")
    @classmethod
    def _limit_size(cls, table: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if (size := len(json.dumps(table, allow_nan=False))) > MAX_CONFIG_BYTES:
            raise ValueError(f"it takes {size:,} bytes, and the limit is {MAX_CONFIG_BYTES:,}")
        json.dumps(table, ensure_ascii=False).encode()  # Refuses text that is not valid Unicode.
        return table


def _read_pair(pair: object) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in str(pair).partition("="))
    if not (name and equals):
        raise ValueError(f"{pair!r} is not NAME=VALUE")
    return name, read_value(text)


def read_value(text: str) -> Any:
    """Return what a user means by a value on the command line: TOML, or else plain text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # TOML wants a digit on both sides of the point, and people leave one out.
        return float(text) if re.fullmatch(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d\d?)?", text) else text
    return value if isinstance(value, int | float | str | list | dict) else text


class AlgorithmSettings(_Group):
    """Algorithm"""

    algorithm: Annotated[AlgorithmName, FIXED] = "local-sgd"
    """How clients step and how their updates are applied."""
    aggregate: AggregateName = "mean"
    """How updates are combined. All but `mean` resist a site that sends wrong ones on purpose."""
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2
    """The share of clients that `trimmed-mean` drops at each end, rounded up."""
    clip: Positive | None = None
    """The longest update that `clipped-mean` lets through. Default: the round's median."""
    secure_aggregation: Annotated[bool, FIXED] = False
    """Let the coordinator see only the sum of the updates and metrics, from 3 to 100 sites."""
    guard: bool = True
    """Leave out wild updates, and go back to a sound round when the model blows up."""
    proximal: Positive = 0.01
    """μ, the strength of the pull in `fedprox` and of any correction that you add."""
    batch_norm: Literal["global", "local"] | None = None
    """Whose statistics BatchNorm trains with. Default: `global` under `auto`, else `local`."""
    outer: Annotated[OuterName | None, FIXED] = None
    """The coordinator's optimizer. Default: the algorithm's own."""
    outer_lr: Positive | None = None
    """Its learning rate. Default: the algorithm's own."""
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Its momentum, or β₁. Default: 0.9."""
    compression: Annotated[CompressionName, FIXED] = "none"
    """Lossy compression of both directions, with error feedback."""
    top_k: Annotated[float, Field(gt=0, le=0.5), FIXED] = 0.05
    """The share of values that `top-k` compression sends."""

    @field_validator("algorithm")
    @classmethod
    def _resolve_alias(cls, name: AlgorithmName) -> AlgorithmName:
        return "local-sgd" if name == "fedavg" else name


class ModelSettings(_Group):
    """Model"""

    init: Annotated[Path | None, FIXED] = None
    """A safetensors file of initial weights. Default: those of the first client by name."""
    private: Annotated[tuple[str, ...], FIXED] = ()
    """Name patterns, such as `head.*`, of tensors that never leave a client."""
    frozen: Annotated[Literal["store", "local"], FIXED] = "store"
    """Whether the run stores the frozen weights, or they stay at the sites, which all have them."""


class EvaluationSettings(_Group):
    """Evaluation"""

    evaluate_every: Annotated[int, Field(ge=0)] = 10
    """Rounds between evaluations of the global model; 0 evaluates only at the end."""
    metric: Annotated[str | None, FIXED_BY_BEST] = None
    """The evaluation metric that picks the best model. Default: the first one reported."""
    metric_mode: Annotated[Literal["min", "max"] | None, FIXED_BY_BEST] = None
    """Whether `metric` should fall or rise. Default: from its name."""
    patience: Annotated[int, Field(ge=1)] | None = None
    """Stop after this many evaluations without a better `metric`."""
    stop_at: float | None = None
    """Stop once `metric` reaches this value."""


class NoCodeSettings(_Group):
    """No-code runs"""

    target: Annotated[str | None, FIXED] = None
    """The column to predict."""
    model: Annotated[Literal["linear", "logistic", "mlp", "cnn"] | None, FIXED] = None
    """The built-in model that `localsgd client` trains."""
    task: Annotated[Literal["classification", "regression"] | None, FIXED] = None
    """Default: from the model and the target's values."""
    dictionary: Annotated[Path | None, FIXED] = None
    """A TOML data dictionary, which names the target and the columns with their units and codes."""
    allow_different: tuple[str, ...] = ()
    """Columns in which the sites' patients really differ, as if by other codes or units."""
    learning_rate: Positive | None = None
    """The built-in model's step size. Default: from the model and the data."""
    l2: Annotated[Annotated[float, Field(ge=0)] | None, FIXED] = None
    """The built-in model's L2 penalty. Default: from the number of rows."""
    batch_size: Annotated[int, Field(ge=1)] | Literal["full"] | None = None
    """Rows per step of the built-in model; `full` gives Local GD."""


class NetworkSettings(_Group):
    """Network"""

    listen: Annotated[str | None, PER_START] = None
    """Where clients connect. Default: port 50051 everywhere, or on loopback when `insecure`."""
    http: Annotated[str, PER_START] = "127.0.0.1:8000"
    """Where the dashboard and the REST API are served."""
    insecure: Annotated[bool, PER_START] = False
    """Accept plaintext connections from anyone, under any name."""
    tls_certificate: Annotated[Path | None, PER_START] = None
    """A PEM certificate chain to serve in place of the run's own."""
    tls_key: Annotated[Path | None, PER_START] = None
    """The PEM private key of `tls_certificate`."""
    public_status: Annotated[bool, PER_START] = False
    """Serve status without the token on addresses other than loopback."""
    http_hosts: Annotated[tuple[str, ...], PER_START] = ()
    """Names by which HTTP may be reached, besides loopback. Default: any, unless on loopback."""


class ResourceSettings(_Group):
    """Resources and output"""

    max_model_mb: Annotated[int, Field(ge=1)] = 16_000
    """The largest model that a client may bring."""
    spool_mb: Annotated[int, Field(ge=0), PER_START] = 100
    """Memory for a round's uploads. The rest waits on disk."""
    keep_rounds: Annotated[int, Field(ge=1, le=1000)] = 6
    """How many older rounds stay on disk for `rollback`, beside the last three."""
    tensorboard: Annotated[bool, PER_START] = False
    """Write TensorBoard event files to the run folder."""


class Settings(
    ResourceSettings,
    NetworkSettings,
    NoCodeSettings,
    EvaluationSettings,
    ModelSettings,
    AlgorithmSettings,
    RoundSettings,
    SiteSettings,
):
    """All the settings of a run."""

    @field_validator("private", "http_hosts", "allow_different", mode="before")
    @classmethod
    def _split_at_commas(cls, value: object) -> object:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @property
    def quorum(self) -> int:
        """How many updates a round needs."""
        return self.min_clients or (self.clients_per_round or self.clients) // 2 + 1

    @property
    def least_in_sum(self) -> int:
        """How many sites a secure sum needs."""
        return max(self.quorum, MIN_SECURE_SITES)

    @property
    def round_length(self) -> Literal["steps", "auto", "epochs", "seconds"]:
        """Which setting decides H."""
        if self.round_seconds or self.local_epochs:
            return "seconds" if self.round_seconds else "epochs"
        return "auto" if self.local_steps == "auto" else "steps"

    @property
    def no_code(self) -> bool:
        """Whether the sites are `localsgd client` processes, which train a built-in model."""
        return bool(self.target or self.model or self.dictionary)


GROUPS: dict[str, list[str]] = {
    str(group.__doc__): list(group.model_fields)
    for group in reversed(Settings.__bases__)
    if issubclass(group, _Group)
}
"""The names of the settings, under the title of each group."""


def lifetime(name: str) -> Lifetime:
    marks = (mark for mark in Settings.model_fields[name].metadata if isinstance(mark, Lifetime))
    return next(marks, Lifetime.REMEMBERED)
