"""What a site demands of a run, whatever the coordinator says."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from localsgd_client.config_rules import ConfigRules, objection_to_config
from localsgd_common.errors import AccessError, SettingsError
from localsgd_common.limits import (
    CLIENT_NAME,
    CLIENT_NAME_RULE,
    MAX_CLIENTS,
    MAX_LOCAL_STEPS,
    MAX_SECURE_SITES,
    MIN_SECURE_SITES,
)
from localsgd_protos import training_pb2 as pb

_SHAPES = {
    "config": 'give "plain", "any", or a table in which each name has one of those two, a list of '
    "choices, or a range with `min` below `max`",
    "tasks": f"give each task a name ({CLIENT_NAME_RULE}) and a list of its command's words",
}
TaskName = Annotated[str, Field(pattern=f"^{CLIENT_NAME.pattern}$")]


class PolicyError(AccessError):
    """The run asks for what this site's policy forbids. The message may go to the coordinator."""

    @classmethod
    def because(cls, objection: str) -> "PolicyError":
        return cls(f"this site's policy {objection}")


class Policy(BaseModel):
    """A site's own rules. Give one to `join`, or the path of a TOML file with the same names."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )

    secure_aggregation: bool = False
    """Refuse a run without it. So does either of the next two."""
    min_sites: Annotated[int, Field(ge=MIN_SECURE_SITES, le=MAX_SECURE_SITES)] | None = None
    """Take part only in sums of at least this many sites, which as many must agree to unmask."""
    fingerprint: str | None = None
    """Take part only in sums among the sites that have this fingerprint."""
    show_metrics: bool = False
    """Let the coordinator see this site's own metrics, which otherwise go through the sum."""
    min_announced_sites: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """Refuse a run whose rounds may have fewer updates. That is only the coordinator's word."""
    min_local_steps: Annotated[int, Field(ge=1, le=MAX_LOCAL_STEPS)] | None = None
    """Send no update of fewer optimizer steps."""
    max_epsilon: Annotated[float, Field(ge=0.05, lt=1000)] | None = None
    """Take part only under `Privacy`, and spend at most this on a data set over all runs."""
    max_delta: Annotated[float, Field(gt=1e-16, lt=0.1)] = 1e-5
    """The δ that goes with `max_epsilon`."""
    config: ConfigRules | None = None
    """The names and values that are accepted. Default: "plain" under an agent, or else "any"."""
    evaluation_runs: bool = True
    """Accept a run that only evaluates a given model."""
    tasks: dict[TaskName, Annotated[list[str], Field(min_length=1)]] = {}
    """The commands that `localsgd site` offers, by name."""
    approve: bool = False
    """Wait for `localsgd approve` before each run. It needs `localsgd site`."""
    log: bool = False
    """Keep the site's log even without `localsgd site`."""

    def __init__(self, /, **rules: Any) -> None:
        try:
            super().__init__(**rules)
        except ValidationError as error:
            problems = {str(each["loc"][0]): each["msg"].lower() for each in error.errors()}
            found = (f"`{key}`: {_SHAPES.get(key, text)}" for key, text in problems.items())
            raise SettingsError(f"the policy cannot be used: {'; '.join(found)}") from None

    @classmethod
    def of(cls, given: "Policy | str | os.PathLike[str] | None") -> "Policy":
        """Return the policy that a user has given, as itself or as a file."""
        if given is None or isinstance(given, Policy):
            return given or cls()
        if not isinstance(given, str | os.PathLike):
            raise SettingsError(f"`policy` must be a Policy or a file's path, not {given!r}")
        try:
            rules = tomllib.loads(Path(given).expanduser().read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise SettingsError(f"cannot read the policy {given}: {error}") from None
        if not rules:
            raise SettingsError(f"the policy {given} is empty, and so would demand nothing")
        return cls(**rules)

    @property
    def demands_secure_sums(self) -> bool:
        return bool(self.secure_aggregation or self.min_sites or self.fingerprint is not None)

    def within(self, outer: "Policy") -> "Policy":
        """Return this policy, with the stricter of each two rules that a site acts on itself."""
        if len({self.fingerprint, outer.fingerprint} - {None}) > 1:
            raise SettingsError(
                "the script's policy and that of `localsgd site` have two fingerprints"
            )
        both = self, outer
        budgets = [each for each in both if each.max_epsilon]
        stricter = {
            "secure_aggregation": self.secure_aggregation or outer.secure_aggregation,
            "min_sites": max(each.min_sites or 0 for each in both) or None,
            "fingerprint": outer.fingerprint if self.fingerprint is None else self.fingerprint,
            "show_metrics": outer.show_metrics and (self.show_metrics or self == Policy()),
            "min_local_steps": max(each.min_local_steps or 0 for each in both) or None,
            "max_epsilon": min((each.max_epsilon or 0 for each in budgets), default=None),
            "max_delta": min(each.max_delta for each in budgets or both),
        }
        return self.model_copy(update=stricter)

    def check_run(self, run: pb.Welcome) -> None:
        """Raise unless the run is acceptable, as far as that can be known before it begins."""
        secure_sites = run.secure_sites
        if self.demands_secure_sums and not secure_sites:
            raise PolicyError.because(
                "demands secure aggregation, and the run lacks it; ask for a run with "
                "`secure_aggregation`"
            )
        if (self.min_sites or 0) > secure_sites:
            raise PolicyError.because(
                f"demands {self.min_sites} sites in each sum, and the run has only {secure_sites}"
            )
        self.check_config(run.config)
        if (self.min_announced_sites or 0) > run.quorum:
            raise PolicyError.because(
                f"demands {self.min_announced_sites} sites in each round, and the run needs only "
                f"{run.quorum}; raise `min_clients`"
            )
        if not (run.rounds or self.evaluation_runs):
            raise PolicyError.because("accepts no run that only evaluates")
        if run.rounds and run.local_steps:
            self.check_steps(run.local_steps)

    def check_config(self, text: str) -> None:
        if objection := objection_to_config("any" if self.config is None else self.config, text):
            raise PolicyError.because(objection)

    def check_steps(self, steps: int) -> None:
        # The count stays here: under `local_epochs` it would tell the size of the data.
        if steps < (self.min_local_steps or 0):
            raise PolicyError.because(
                f"demands {self.min_local_steps:,} local steps in each round, and the run's rounds "
                "are shorter; raise `local_steps` or `local_epochs`"
            )
