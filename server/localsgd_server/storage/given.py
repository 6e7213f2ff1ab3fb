"""From what a user has given to the whole settings of a new run."""

from collections.abc import Collection, Mapping
from typing import Any

from localsgd_common.errors import SettingsError
from localsgd_common.nocode.defaults import nocode_defaults
from localsgd_common.settings import Settings, parse_settings
from localsgd_common.settings.compatibility import check_compatible
from localsgd_common.settings.fields import NoCodeSettings

ROUND_LENGTHS = frozenset({"local_steps", "local_epochs", "round_seconds"})
DECIDE_THE_STOP = frozenset({"patience", "stop_at", "metric", "metric_mode"})
FILES = ("init", "dictionary")
"""The settings that name a file. A hub's queue holds each as the path of a copy within the hub."""


def complete(given: Mapping[str, Any]) -> Settings:
    return parse_settings(nocode_defaults(given) | dict(given))


def check_steps_can_change(settings: Mapping[str, Any]) -> None:
    for other in ("round_seconds", "local_epochs"):
        if settings.get(other):
            raise SettingsError(f"`local_steps` has no effect while `{other}` sets H")


def check_given(settings: Settings, given: Collection[str], custom: Collection[str] = ()) -> None:
    """Refuse what would be accepted and then have no effect, or a wrong one."""
    check_compatible(settings, custom)
    if not settings.no_code:
        for name in NoCodeSettings.model_fields:
            if name in given and getattr(settings, name) not in (None, ()):
                raise SettingsError(
                    f"`{name}` is for the built-in models, which need `target`. Sites that call "
                    f"`join` can read a value from `run.config`: give `--config {name}=VALUE`"
                )
