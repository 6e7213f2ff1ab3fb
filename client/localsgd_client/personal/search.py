"""`personalize`: try fine-tuned models, and keep the global one unless it is clearly beaten."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from localsgd_client.model.sharded import fsdp_modules
from localsgd_client.personal.batches import are_the_same_rows, check_batches
from localsgd_client.personal.contest import Contest, Gain
from localsgd_client.personal.held_out import HeldOut, Loss, same_randomness
from localsgd_client.personal.tuning import Snapshot, Tuner
from localsgd_client.training.process import is_in_a_run
from localsgd_common.errors import SettingsError

MIN_PARTS = 5
"""Fewer held-out rows than this say nothing about their own noise."""
_FIRST_RATE = 4.0**-5
_HIGHER_RATES = [_FIRST_RATE * 4**power for power in range(1, 5)]
_LOWER_RATES = [_FIRST_RATE / 4**power for power in range(1, 6)]
_BLENDS = 3  # All, a half and a quarter of the way from the global weights.


@dataclass(frozen=True)
class Choice:
    """Which model `personalize` has left in place. The losses are means over the held-out rows."""

    is_personal: bool
    reason: str
    global_loss: float = math.nan
    personal_loss: float = math.nan
    """That of the best fine-tuned model, kept or not. NaN if there was none."""

    def __str__(self) -> str:
        return f"Kept the {'personal' if self.is_personal else 'global'} model: {self.reason}."


def personalize(
    model: nn.Module,
    loss: Loss,
    training: Iterable[Any],
    held_out: Iterable[Any],
    *,
    steps: int = 200,
) -> Choice:
    """After a run, fine-tune `model` in place if that clearly lowers its held-out loss.

    Nothing is sent. The result has no differential privacy, even if the run had.

    Args:
        model: Holds the global weights. Its trainable parameters are tuned.
        loss: `loss(model, batch)` returns the batch's mean loss, or one loss for each row.
            Lower is better. The batch's tensors are already on the model's device.
        training: This site's batches, such as a `DataLoader`.
        held_out: Batches of rows that were never trained on. They are read once, into memory.
        steps: The length of each fine-tune.
    """
    if not isinstance(model, nn.Module):
        raise SettingsError(f"`model` must be an nn.Module, not a {type(model).__name__}")
    if isinstance(loss, nn.Module) or not callable(loss):
        raise SettingsError(
            "`loss` must be a function of the model and a batch, such as "
            "`lambda model, batch: loss_fn(model(batch[0]), batch[1])`"
        )
    if not isinstance(steps, int) or steps < 1:
        raise SettingsError(f"`steps` must be a whole number from 1, not {steps!r}")
    check_batches("training", training)
    check_batches("held_out", held_out)
    if getattr(getattr(held_out, "sampler", None), "replacement", False):
        raise SettingsError("`held_out` must give each row once, not draw them with replacement")
    if is_in_a_run(model):
        raise SettingsError("call `personalize` after the run, which would send the tuned weights")
    if fsdp_modules(model):  # Its ranks would each try their own rates, and wait for each other.
        raise SettingsError("`personalize` cannot tune under FSDP; load an unsharded copy")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # Ranks may try different rates, so none must wait for another.
    tuner = Tuner(model)
    with tuner.borrowing():
        scorer = HeldOut(model, loss, held_out, tuner.device)
        with same_randomness(tuner.device):
            seen = itertools.islice(training, steps)
            if training is held_out or are_the_same_rows(scorer.batches, seen):
                raise SettingsError("`held_out` must be other rows than `training`")
        return _choose(tuner, scorer, partial(tuner.tune, loss, training, steps))


def _choose(tuner: Tuner, held_out: HeldOut, tune: Callable[[float, bool], bool]) -> Choice:
    contest = Contest(*held_out.losses())
    before = contest.global_loss
    if contest.parts < MIN_PARTS:
        reason = (
            f"a comparison needs {MIN_PARTS} held-out losses, of rows or of batches, "
            f"and has {contest.parts}"
        )
        return Choice(False, reason, before)
    best, best_merit = Gain(-math.inf, 0.0), -math.inf
    best_weights = Snapshot(tuner.parameters)

    def gain_at(rate: float, only_biases: bool) -> float:
        nonlocal best, best_merit
        if not tune(rate, only_biases):
            return -math.inf
        gains = []
        for _ in range(_BLENDS):
            gains.append(gain := contest.enter(held_out.losses()[0]))
            # Biases can hardly overfit, so a change to all weights has more to prove.
            merit, margin = gain.mean - (0 if only_biases else gain.error), contest.margin()
            if (gain.exceeds(margin), merit) > (best.exceeds(margin), best_merit):
                best, best_merit = gain, merit
                best_weights.retake()
            tuner.global_weights.restore_halfway()
        return max(gain.mean for gain in gains)

    # Biases come last. They raise the margin least, so the best so far is seldom overtaken by it.
    _climb(partial(gain_at, only_biases=False))
    if 0 < len(tuner.biases) < len(tuner.parameters):
        _climb(partial(gain_at, only_biases=True))
    is_personal = best.exceeds(margin := contest.margin())
    (best_weights if is_personal else tuner.global_weights).restore()
    if best.mean == -math.inf:
        return Choice(False, "no fine-tune had a finite loss and gradient", before)
    after = before - best.mean
    reason = (
        f"fine-tuning takes the held-out loss from {before:.4g} to {after:.4g}, "
        f"and chance explains a fall of {margin * best.error:.2g}"
    )
    return Choice(is_personal, reason, before, after)


def _climb(gain_at: Callable[[float], float]) -> None:
    """Try higher rates for as long as they gain no less; if none gains more, lower ones."""
    first = gain_at(_FIRST_RATE)
    for rates in (_LOWER_RATES,) if first == -math.inf else (_HIGHER_RATES, _LOWER_RATES):
        most = first
        for rate in rates:
            if (gain := gain_at(rate)) < most:
                break
            most = gain
        if most > first:
            return
