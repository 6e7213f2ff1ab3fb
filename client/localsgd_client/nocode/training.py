"""Train a built-in model with the other sites, and once more on this site's rows alone."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from localsgd_client.nocode.models import build_model, loss, score
from localsgd_client.nocode.site import Examples
from localsgd_common.errors import SettingsError
from localsgd_common.schema import ModelCard, Recipe
from localsgd_common.schema_defaults import is_linear, smoothness

_LONGEST_GRADIENT = 5.0


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        raise SettingsError(f"cannot train on device `{name}`: {cause}") from None
    return torch.device(name)


class Trainer:
    """One model, its optimizer and this site's rows."""

    def __init__(
        self, card: ModelCard, recipe: Recipe, examples: Examples, device: torch.device
    ) -> None:
        self.card = card
        self.recipe = recipe
        self.steps = 0
        self.model = build_model(card, recipe.seed).to(device)
        self._inputs = torch.from_numpy(examples.inputs).to(device)
        self._targets = torch.from_numpy(examples.targets).float().to(device)
        self._rate = recipe.learning_rate
        if is_linear(card) and not recipe.fixed_rate:
            self._rate = min(self._rate, self._stable_rate())
        parameters = list(self.model.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": recipe.l2},
            {"params": [p for p in parameters if p.dim() == 1]},
        ]
        self.optimizer = torch.optim.SGD(groups, lr=self._rate, momentum=recipe.momentum)

    def _stable_rate(self) -> float:
        """The summaries leave out extreme rows, and a late site had no say in the shared rate."""
        row_norm = 1 + float(torch.linalg.vector_norm(self._inputs)) ** 2 / len(self._inputs)
        return 1.5 / smoothness(self.card, row_norm, self.recipe.l2)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one shuffled pass over the rows."""
        size, rows = self.recipe.batch_size, len(self._inputs)
        if size == "full" or size >= rows:
            yield self._inputs, self._targets
            return
        generator = torch.Generator().manual_seed((self.recipe.seed + self.steps) % 2**63)
        order = torch.randperm(rows, generator=generator).to(self._inputs.device)
        for batch in order.tensor_split(math.ceil(rows / size)):
            yield self._inputs.index_select(0, batch), self._targets.index_select(0, batch)

    def step(self, batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
        """Take one step, with `progress` the share of training that is done. Return the loss."""
        if not self.recipe.fixed_rate:
            # Falling to zero removes the batches' noise and the sites' drift from the result.
            for group in self.optimizer.param_groups:
                group["lr"] = self._rate * min(1.0, 2 * (1 - progress))
        self.optimizer.zero_grad()
        value = loss(self.card, self.model(batch[0]), batch[1])
        value.backward()
        if not is_linear(self.card):
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), _LONGEST_GRADIENT)
        self.optimizer.step()
        self.steps += 1
        return value.detach()

    def score(self, examples: Examples) -> dict[str, float]:
        inputs, targets = torch.from_numpy(examples.inputs), torch.from_numpy(examples.targets)
        return score(self.card, self.model, inputs, targets)


def train_alone(
    card: ModelCard, recipe: Recipe, examples: Examples, device: torch.device, steps: int
) -> Trainer:
    """Return what this site would have had from the same recipe without the others."""
    if not recipe.fixed_l2:
        recipe = recipe.model_copy(update={"l2": recipe.l2 * card.rows / len(examples)})
    trainer = Trainer(card, recipe, examples, device)
    batches = itertools.chain.from_iterable(itertools.repeat(trainer))
    for step, batch in enumerate(itertools.islice(batches, steps)):
        trainer.step(batch, step / steps)
    return trainer
