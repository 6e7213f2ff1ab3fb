"""What the user brings to a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.policy import Policy
from localsgd_client.privacy.terms import Privacy
from localsgd_client.training.metrics import Appraise, Evaluate
from localsgd_common.errors import PrivacyError


@dataclass(frozen=True, kw_only=True)
class Site:
    """The arguments of `join` that concern training, once they have been checked."""

    model: nn.Module
    optimizers: tuple[Optimizer, ...]
    examples: int
    evaluate: Evaluate | None = None
    evaluation_examples: int = 0
    on_model: Callable[[nn.Module], object] | None = None
    keep_best: bool = False
    private: tuple[str, ...] = ()
    private_from: Path | None = None
    state_dir: Path | None
    privacy: Privacy | None
    policy: Policy
    appraise: Appraise | None = None
    """What a no-code site adds to each evaluation, for the report."""


def bound_by_policy(site: Site, endpoint: Endpoint) -> Site:
    """Return the site under its agent's rules, if it has one, and within its privacy budget."""
    policy = endpoint.turn.bind(site.policy) if endpoint.turn else site.policy
    state_dir = site.state_dir
    # ZeRO's state cannot be saved, and a script that works without an agent must work under one.
    if endpoint.turn and not any(hasattr(o, "consolidate_state_dict") for o in site.optimizers):
        state_dir = state_dir or endpoint.turn.state_dir
    if policy.max_epsilon and not site.privacy:
        raise PrivacyError("this site's policy has `max_epsilon`, so `join` needs `privacy`")
    privacy = site.privacy and site.privacy.within(policy)
    return replace(site, policy=policy, state_dir=state_dir, privacy=privacy)
