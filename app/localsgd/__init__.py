"""Train one model across machines that cannot pool their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from localsgd_common.errors import (
    AccessError,
    DataError,
    Error,
    ModelError,
    NetworkError,
    PrivacyError,
    ProtocolError,
    RunFailedError,
    SettingsError,
    StorageError,
)

if TYPE_CHECKING:
    from localsgd.coordination import Round, coordinate
    from localsgd.queueing import cancel, runs, submit
    from localsgd.simulation import Problem, simulate
    from localsgd_client.nocode.predictor import load_model
    from localsgd_client.personal.search import personalize
    from localsgd_client.policy import Policy
    from localsgd_client.privacy.terms import Privacy
    from localsgd_client.run import Run, config, join

# These import torch, which takes seconds, and `localsgd status` has no need of it.
_LAZY = {
    "Round": "localsgd.coordination",
    "coordinate": "localsgd.coordination",
    "cancel": "localsgd.queueing",
    "runs": "localsgd.queueing",
    "submit": "localsgd.queueing",
    "Problem": "localsgd.simulation",
    "simulate": "localsgd.simulation",
    "Privacy": "localsgd_client.privacy.terms",
    "Policy": "localsgd_client.policy",
    "Run": "localsgd_client.run",
    "config": "localsgd_client.run",
    "join": "localsgd_client.run",
    "load_model": "localsgd_client.nocode.predictor",
    "personalize": "localsgd_client.personal.search",
}

__all__ = [
    "AccessError",
    "DataError",
    "Error",
    "ModelError",
    "NetworkError",
    "Policy",
    "Privacy",
    "PrivacyError",
    "Problem",
    "ProtocolError",
    "Round",
    "Run",
    "RunFailedError",
    "SettingsError",
    "StorageError",
    "cancel",
    "config",
    "coordinate",
    "join",
    "load_model",
    "personalize",
    "runs",
    "simulate",
    "submit",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'localsgd' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__} - {"TYPE_CHECKING", "Any", "import_module"})
