"""The counts that a site sends in the open. Unless `exact`, none stands for under five people."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from localsgd_client.nocode import small_counts
from localsgd_client.nocode.column import Indices
from localsgd_client.nocode.models import outputs_of, score
from localsgd_client.nocode.site import Examples, SiteData
from localsgd_client.nocode.small_counts import headcount
from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import MIN_ROWS, ModelCard
from localsgd_common.nocode.sums import CELLS, LARGEST_LOGIT, Array


@dataclass(frozen=True)
class SiteSums:
    """Each `part` is one of `sums.PARTS`."""

    site: SiteData
    card: ModelCard
    training: Examples
    held_out: Examples
    exact: bool

    def examples(self, part: str) -> Examples:
        return self.training if part == sums.TRAINING else self.held_out

    def may_score(self, part: str) -> bool:
        """Whether scores on these rows may leave the site."""
        persons = self._persons(part)
        if self.exact:
            return headcount(persons) >= MIN_ROWS
        return small_counts.can_be_scored(self.card, self.examples(part).targets, persons)

    def of(self, model: nn.Module, *, is_final: bool) -> dict[str, Array]:
        parts = sums.PARTS if is_final else (sums.HELD_OUT,)
        found = {part: risks for part in parts if (risks := self.risks(part, model)) is not None}
        if sums.HELD_OUT in found:
            counts = found[sums.HELD_OUT].reshape(2, CELLS)
            estimate = sums.auc(counts) if counts.sum(1).all() else 0
            caught = cells_of(model, self.held_out)[self.held_out.targets == 1] >= CELLS // 2
            missed = self.pairs_beyond(estimate, sums.HELD_OUT, model)
            found[sums.UNBLURRED] = np.array([len(caught), caught.sum(), missed])
        return found | {sums.COHORT: self._cohort()} if is_final else found

    def risks(self, part: str, model: nn.Module) -> Array | None:
        """Count the rows of each of two classes by predicted risk, if they may leave."""
        if len(self.card.classes) != 2 or not self.may_score(part):
            return None
        examples, persons = self.examples(part), self._persons(part)
        cells = cells_of(model, examples)
        counts = [
            np.bincount(cells[own], minlength=CELLS)
            if self.exact
            else small_counts.blurred(cells[own], persons[own])
            for own in (examples.targets == 0, examples.targets == 1)
        ]
        return np.concatenate(counts, dtype=float)

    def pairs_beyond(self, estimate: float, part: str, model: nn.Module) -> float:
        """Count the pairs of an event and a non-event by which the site's AUC passes `estimate`."""
        examples = self.examples(part)
        inputs, targets = torch.from_numpy(examples.inputs), torch.from_numpy(examples.targets)
        pairs = int((targets == 0).sum() * (targets == 1).sum())
        return pairs and pairs * (score(self.card, model, inputs, targets)["auc"] - estimate)

    def _persons(self, part: str) -> Indices:
        if part == sums.TRAINING:
            return self.site.persons(self.card)
        return self.site.held_out.people.of(self.site.held_out.rows)

    def _cohort(self) -> Array:
        training, held_out = self.site.training, self.site.held_out
        source, persons = training.source, self._persons(sums.TRAINING)
        used = [part.rows for part in (training, held_out) if part.source is source]
        lacking = np.setdiff1d(np.arange(source.rows), np.concatenate(used), assume_unique=True)
        known = self.site.known(self.card)
        shown = held_out.headcount >= MIN_ROWS
        counts = [len(persons), headcount(persons)]
        counts += [shown * len(held_out.rows), shown * held_out.headcount]
        for rows in lacking, training.rows[~known]:
            counts.append(self._banded(len(rows), training.people.count(rows)))
        return np.array(counts, dtype=float)

    def _banded(self, count: int, people: int) -> int:
        return count if self.exact else (people >= MIN_ROWS) * (count - count % MIN_ROWS)


def cells_of(model: nn.Module, examples: Examples) -> Indices:
    """Return the cell of each row's predicted risk."""
    logits = outputs_of(model, torch.from_numpy(examples.inputs))[:, 0].nan_to_num().numpy()
    cells: Indices = ((logits / LARGEST_LOGIT + 1) * CELLS / 2).clip(0, CELLS - 1).astype(np.intp)
    return cells
