"""What the user brings to a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.oversight.turn import Turn
from localsgd_client.policy import Policy
from localsgd_client.privacy.terms import Privacy
from localsgd_client.training.metrics import Appraise, Evaluate
from localsgd_common.errors import PrivacyError
from localsgd_protos import training_pb2 as pb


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
    turn: Turn | None = None
    """From `localsgd site`, if that has started this process."""
    privacy: Privacy | None
    policy: Policy
    appraise: Appraise | None = None
    """What a no-code site adds to each evaluation, for the report."""
    answer: Callable[[str, pb.Report], None] | None = None
    """Puts a no-code site's answer to a plan's `question` in its report."""

    @property
    def has_agents_folder(self) -> bool:
        """`state_dir` is the agent's folder for this run, because the script gave none."""
        return self.turn is not None and self.state_dir == self.turn.folder


def bound_by_policy(site: Site, endpoint: Endpoint) -> Site:
    """Return the site under its agent's rules, if it has one, and within its privacy budget."""
    if turn := endpoint.turn:
        site = replace(site, policy=turn.bind(site.policy), turn=turn)
        # ZeRO's state cannot be saved, and a script that works alone must work under an agent.
        can_save = not any(hasattr(each, "consolidate_state_dict") for each in site.optimizers)
        if can_save and site.state_dir is None:
            site = replace(site, state_dir=turn.folder)
    if site.privacy:
        return replace(site, privacy=site.privacy.within(site.policy))
    if site.policy.max_epsilon:
        raise PrivacyError("this site's policy has `max_epsilon`, so `join` needs `privacy`")
    return site
