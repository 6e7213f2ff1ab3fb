"""Every setting of a run. Each field is a TOML key, a flag and a `LOCALSGD_*` variable."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from localsgd_common.algorithms import ALGORITHMS, OuterName
from localsgd_common.errors import SettingsError
from localsgd_common.limits import MAX_CLIENTS, MAX_LOCAL_STEPS

if TYPE_CHECKING:
    AlgorithmName = str
else:
    AlgorithmName = Literal[*ALGORITHMS, "fedavg"]
AggregateName = Literal["mean", "median", "trimmed-mean", "clipped-mean"]
CompressionName = Literal["none", "bf16", "int8", "int4", "top-k"]
ClientCount = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
StepCount = Annotated[int, Field(ge=1, le=MAX_LOCAL_STEPS)]
Positive = Annotated[float, Field(gt=0)]

ENVIRONMENT_PREFIX = "LOCALSGD_"


class Settings(BaseModel):
    """The settings of a run."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    # Rounds
    clients: ClientCount = 2
    """How many clients must join before round 1."""
    min_clients: ClientCount | None = None
    """How many updates a round needs. Default: more than half of those expected."""
    clients_per_round: ClientCount | None = None
    """Ask a seeded sample of this many clients each round. Default: all."""
    rounds: Annotated[int, Field(ge=1, le=10**9)] = 100
    """Rounds to train. Raise it to extend a finished run."""
    local_steps: StepCount | Literal["auto"] = 20
    """H, the optimizer steps between averages, or `auto`."""
    round_seconds: Positive | None = None
    """Let each client step for this long, in place of a fixed H."""
    round_timeout: Positive | None = None
    """Seconds after which a connected client is left out. Default: from the others' times."""
    grace: Positive = 5.0
    """Seconds that a round waits for a lost client to come back."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds client sampling and no-code models."""

    # Algorithm
    algorithm: AlgorithmName = "local-sgd"
    """How clients step and how their updates are applied."""
    weighting: Literal["examples", "equal"] = "examples"
    """Weigh clients by their examples, which aims at the pooled optimum, or equally."""
    aggregate: AggregateName = "mean"
    """How updates are combined. All but `mean` resist wild updates."""
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2
    """The share of clients that `trimmed-mean` drops at each end, rounded up."""
    clip: Positive | None = None
    """The longest update that `clipped-mean` lets through. Default: the round's median."""
    proximal: Positive = 0.01
    """μ of `fedprox`."""
    outer: OuterName | None = None
    """The coordinator's optimizer. Default: the algorithm's own."""
    outer_lr: Positive | None = None
    """Its learning rate. Default: the algorithm's own."""
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Its momentum, or β₁. Default: 0.9."""
    compression: CompressionName = "none"
    """Lossy compression of both directions, with error feedback."""
    top_k: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The share of values that `top-k` compression sends."""

    # Model
    init: Path | None = None
    """A safetensors file of initial weights. Default: those of the first client by name."""
    private: tuple[str, ...] = ()
    """Name patterns, such as `head.*`, of tensors that never leave a client."""

    # Evaluation
    evaluate_every: Annotated[int, Field(ge=0)] = 10
    """Rounds between evaluations of the global model; 0 evaluates only at the end."""
    metric: str | None = None
    """The evaluation metric that picks the best model. Default: the first one reported."""
    metric_mode: Literal["min", "max"] | None = None
    """Whether `metric` should fall or rise. Default: from its name."""
    patience: Annotated[int, Field(ge=1)] | None = None
    """Stop after this many evaluations without a better `metric`."""
    stop_at: float | None = None
    """Stop once `metric` reaches this value."""

    # No-code runs
    target: str | None = None
    """The column to predict."""
    model: Literal["linear", "logistic", "mlp", "cnn"] | None = None
    """The built-in model that `localsgd client` trains."""
    task: Literal["classification", "regression"] | None = None
    """Default: from the model and the target's values."""
    learning_rate: Positive | None = None
    """The built-in model's step size. Default: from the model and the data."""
    l2: Annotated[float, Field(ge=0)] | None = None
    """The built-in model's L2 penalty. Default: from the number of rows."""
    batch_size: Annotated[int, Field(ge=1)] | Literal["full"] | None = None
    """Rows per step of the built-in model; `full` gives Local GD."""

    # Network
    listen: str | None = None
    """Where clients connect. Default: port 50051 everywhere, or on loopback when `insecure`."""
    http: str = "127.0.0.1:8000"
    """Where the dashboard and the REST API are served."""
    insecure: bool = False
    """Accept plaintext connections from anyone, under any name."""
    tls_certificate: Path | None = None
    """A PEM certificate chain to serve in place of the run's own."""
    tls_key: Path | None = None
    """The PEM private key of `tls_certificate`."""
    public_status: bool = False
    """Serve status without the token on addresses other than loopback."""
    http_hosts: tuple[str, ...] = ()
    """Names by which HTTP may be reached, besides loopback. Default: any, unless on loopback."""

    # Resources and output
    max_model_mb: Annotated[int, Field(ge=1)] = 16_000
    """The largest model that a client may bring."""
    spool_mb: Annotated[int, Field(ge=0)] = 100
    """Memory for a round's uploads. The rest waits on disk."""
    tensorboard: bool = False
    """Write TensorBoard event files to the run folder."""

    @field_validator("algorithm")
    @classmethod
    def _resolve_alias(cls, name: AlgorithmName) -> AlgorithmName:
        return "local-sgd" if name == "fedavg" else name

    @field_validator("private", "http_hosts", mode="before")
    @classmethod
    def _split_patterns(cls, value: object) -> object:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @property
    def quorum(self) -> int:
        """How many updates a round needs."""
        return self.min_clients or (self.clients_per_round or self.clients) // 2 + 1


def check_names(values: Mapping[str, Any]) -> None:
    for key in values:
        if key not in Settings.model_fields:
            nearest = difflib.get_close_matches(key.lower(), Settings.model_fields, 1, 0.4)
            hint = f"; did you mean `{nearest[0]}`?" if nearest else ""
            raise SettingsError(f"unknown setting `{key}`{hint}")


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate `values`, and report what is wrong with them in the user's terms."""
    check_names(values)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        wanted = (problem["msg"] for problem in error.errors() if problem["loc"][0] == key)
        problems = ", or ".join(message[0].lower() + message[1:] for message in wanted)
        raise SettingsError(f"`{key}` cannot be {values[key]!r}: {problems}") from None
    sample = settings.clients_per_round
    if sample and sample > settings.clients:
        raise SettingsError(f"`clients_per_round` ({sample}) is more than `clients`")
    if settings.quorum > (sample or settings.clients):
        limit = "clients_per_round" if sample else "clients"
        raise SettingsError(f"`min_clients` ({settings.quorum}) is more than `{limit}`")
    if settings.round_seconds and settings.local_steps == "auto":
        raise SettingsError('`round_seconds` and `local_steps = "auto"` both set H; choose one')
    return settings


def given_settings(file: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the user set: flags override variables, which override the file."""
    values: dict[str, Any] = {}
    if file is not None:
        try:
            values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise SettingsError(f"cannot read {file}: {error}") from None
    for name, value in os.environ.items():
        if name.startswith(ENVIRONMENT_PREFIX) and value and name != "LOCALSGD_TOKEN":
            values[name.removeprefix(ENVIRONMENT_PREFIX).lower()] = value
    return values | dict(flags)
