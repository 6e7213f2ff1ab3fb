"""Simulated clients with differential privacy. They sample, clip and pay as real sites do."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from localsgd.simulation.autograd import AutogradStepper
from localsgd.simulation.batches import Batches, as_data_set
from localsgd.simulation.problem import Batch, Problem
from localsgd.simulation.stepper import GroupRound
from localsgd_client.privacy.ledger import Ledger
from localsgd_client.privacy.protection import Protection
from localsgd_client.privacy.randomness import SecretRandom
from localsgd_client.privacy.sampling import Sampling, check_loader, filled_up
from localsgd_client.privacy.terms import Privacy
from localsgd_common.errors import RunFailedError
from localsgd_common.model.layout import Layout
from localsgd_common.settings import Settings


class PrivateStepper(AutogradStepper):
    """Trains clients one at a time. Their ledgers are in memory, and their noise follows `seed`."""

    def __init__(
        self,
        problem: Problem,
        model: nn.Module,
        layout: Layout,
        batches: Batches,
        settings: Settings,
        budgets: Sequence[Privacy | None],
    ) -> None:
        super().__init__(problem, model, layout, batches, settings.private, batched=False)
        self.clients = {
            client: self._protect(client, privacy, settings.seed)
            for client, privacy in enumerate(budgets)
            if privacy
        }

    def train(self, work: GroupRound) -> Tensor:
        if (client := self.clients.get(work.clients[0])) is None:
            return super().train(work)
        protection, (report,) = client.protection, work.reports
        if protection.begin_round(work.starts[0].plan, counted_steps=0):
            raise RunFailedError(f"client {work.clients[0]} has no privacy budget left")
        # A wild gradient would be clipped.
        losses = super().train(replace(work, batches=client.draw(work.steps), spikes={}))
        protection.clear_to_send(report)
        return losses

    def _protect(self, client: int, privacy: Privacy, seed: int) -> "_PrivateClient":
        trainee, rows = self._trainee(client), self._batches.examples[client]
        random = SecretRandom(hashlib.sha256(f"{seed}/{client}".encode()).digest())
        shared = [parameter for _, parameter in self._trained(trainee.model)]
        protection = Protection(
            privacy, Ledger(), trainee.model, [trainee.optimizer], shared, rows, random
        )
        return _PrivateClient(self._problem, client, protection, random)


class _PrivateClient:
    def __init__(
        self, problem: Problem, client: int, protection: Protection, random: SecretRandom
    ) -> None:
        self.protection, self._random = protection, random
        data, rows = problem.clients[client], protection.people.rows
        self._collate: Any = default_collate
        size = problem.batch_size or rows
        if isinstance(data, DataLoader):
            size, self._collate, data = check_loader(data, rows), data.collate_fn, data.dataset
        self._rows = as_data_set(data, client)
        # A pass keeps its true length, which the simulator's rounds and schedules go by.
        self._sampling = Sampling(size, protection.count)
        self._sampling.pass_steps = -(-rows // size)

    def draw(self, steps: int) -> Iterator[Batch]:
        for step in range(steps):
            picks = self.protection.people.sample(self._sampling.rate, self._random)
            if type(self._rows) is TensorDataset and self._collate is default_collate:
                inputs, targets = self._rows[filled_up(picks)]
            else:
                inputs, targets = self._collate([self._rows[row] for row in filled_up(picks)])
            self.protection.expect(self._sampling, len(picks), not step)
            yield inputs[None], targets[None]
            self.protection.after_step()
