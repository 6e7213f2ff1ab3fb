"""Sets a site's differential privacy up. Opacus is imported only if the site asks for it."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch.optim import Optimizer

from localsgd_client.model.weights import Weights
from localsgd_client.privacy.ledger import Ledger
from localsgd_client.privacy.unprotected import Unprotected
from localsgd_client.training.ranks import Ranks
from localsgd_client.training.site import Site
from localsgd_common.errors import PrivacyError
from localsgd_common.files import default_state_folder


def protect(
    site: Site,
    optimizers: Sequence[Optimizer],
    weights: Weights,
    ranks: Ranks,
    run_id: str,
    name: str,
) -> Unprotected:
    """Return the site's protection, if it has `privacy`. That holds the ledger until it closes."""
    if (privacy := site.privacy) is None:
        return Unprotected()
    from localsgd_client.privacy.protection import Protection
    from localsgd_client.privacy.randomness import SecretRandom
    from localsgd_client.privacy.refusals import ONE_PROCESS

    if weights.is_sharded:
        raise PrivacyError("`privacy` clips each example's whole gradient, so FSDP cannot be used")
    if ranks.size > 1:
        raise PrivacyError(ONE_PROCESS)
    if site.private_from:
        raise PrivacyError(
            "`private_from` may hold layers that learnt this data without noise, and they would "
            "shape every gradient; under `privacy`, start them afresh"
        )
    ledger = Ledger(privacy.data or name, run_id)
    state_dir = None if site.has_agents_folder else site.state_dir
    ledger.open(default_state_folder(), state_dir, is_named=bool(privacy.data))
    with ExitStack() as on_failure:
        on_failure.callback(ledger.close)
        shared, random = weights.parameters(), SecretRandom()
        protection = Protection(
            privacy, ledger, site.model, optimizers, shared, site.examples, random
        )
        on_failure.pop_all()
    return protection
