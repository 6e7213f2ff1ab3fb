"""How far a run has come in a trainer's steps, also when its rounds are not measured in them."""

from typing import NamedTuple

from localsgd_client.training.schedule import Schedule
from localsgd_protos import training_pb2 as pb

# A schedule that is built for a run of unknown length is stretched to it, and has this many values
# in each round.
_NOMINAL_STEPS = 100


class Progress(NamedTuple):
    """A site's place in the run, in optimizer steps."""

    step: int
    total: int
    """Above `step` while the run trains. It changes with the run's settings."""


def expected_progress(welcome: pb.Welcome, epoch_steps: int | None) -> Progress:
    """Return the progress to assume before joining. `epoch_steps` is None for unsized data."""
    steps = welcome.local_epochs * (epoch_steps or 0) or welcome.local_steps or _NOMINAL_STEPS
    return Progress(0, max(welcome.rounds, 1) * steps)


def measure_progress(schedule: Schedule, step: int, epoch_steps: int | None) -> Progress:
    """Return the progress of a site whose `run.step` is `step`."""
    plan, in_round = schedule.plan, step - schedule.steps_before
    if schedule.total_steps is not None:
        return Progress(step, schedule.total_steps)
    if schedule.total_epochs is not None and epoch_steps:
        in_round = min(in_round, plan.local_epochs * epoch_steps - 1)
        step = plan.epochs_before * epoch_steps + in_round
        return Progress(step, schedule.total_epochs * epoch_steps)
    # Nobody knows the length in steps, so choose it to make step / total the share of the rounds.
    done = plan.round - 1
    usual = schedule.steps_before / done if schedule.steps_before and done else plan.local_steps
    if not step:
        return Progress(0, max(plan.rounds, 1) * plan.local_steps)
    rounds_done = done + in_round / max(usual, in_round + 1)
    return Progress(step, max(round(step * plan.rounds / rounds_done), step + 1))
