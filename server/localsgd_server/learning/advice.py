"""A sentence for the operator when communication or drift dominates a round."""

from collections.abc import Sequence

from localsgd_common.settings import Settings
from localsgd_common.settings.choice import choose_algorithm
from localsgd_common.status import RoundRecord
from localsgd_server.learning.diagnostics import DRIFT_DOMINATES, cancellation, round_cost
from localsgd_server.learning.updates import Update

# The first rounds include start-up costs, and corrections need a few to take hold.
WARM_UP_ROUNDS = 3
# An overlapped round gains less, so the exchange and the steps must be of like length.
OVERLAP_PAYS_WITHIN = 1.5


def advise(record: RoundRecord, updates: Sequence[Update], settings: Settings) -> str | None:
    if record.round <= WARM_UP_ROUNDS:
        return None
    correctable = settings.algorithm != "auto" and record.correction != "control"
    if correctable and record.local_steps > 1 and cancellation(record) > DRIFT_DOMINATES:
        shorter = settings.local_steps != "auto"
        return (
            f"Drift dominates: clients end a round {record.drift**0.5 / record.update_norm:,.0f} "
            "times further from their average than the model moves. "
            f'Try `algorithm = "auto"`{", or shorter rounds" if shorter else ""}.'
        )
    cost = round_cost(record)
    if record.missing or not cost:
        return None
    steps = record.local_steps
    is_alike = steps / OVERLAP_PAYS_WITHIN < cost < steps * OVERLAP_PAYS_WITHIN
    if is_alike and _bears_delay(record, updates, settings):
        return (
            f"Sites stand idle while updates travel, for {cost / (cost + steps):.0%} of a round. "
            "Try `overlap`, which lets them step on; the simulator shows what your model gains."
        )
    idle = cost - steps if settings.overlap else cost
    if settings.local_steps != "auto" and idle > steps:
        remedy = 'Raise `local_steps`, or set it to "auto"'
        if settings.round_seconds or settings.local_epochs:
            remedy = f"Raise `{'round_seconds' if settings.round_seconds else 'local_epochs'}`"
        return (
            f"Communication dominates: it takes {idle / (idle + steps):.0%} of a round. {remedy}."
        )
    return None


def _bears_delay(record: RoundRecord, updates: Sequence[Update], settings: Settings) -> bool:
    """Whether this is plain averaging of updates that do not cancel.

    Elsewhere the delay of `overlap` may cost more rounds than it saves, or a sample waits anyway.
    SGD with momentum can end a round beyond the optimum, and the delay makes that swing grow.
    """
    if any(each.report.step_sum and not each.report.plain_sgd for each in updates):
        return False
    algorithm = choose_algorithm(settings)
    is_plain = not algorithm.tuned and algorithm.outer == "none"
    suits = is_plain and algorithm.correction != "control" and cancellation(record) <= 1
    return suits and not (settings.overlap or settings.clients_per_round)
