"""A site's privacy for the length of a run: its budget, its loop, and what its reports may say."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from localsgd_client.privacy import refusals
from localsgd_client.privacy.budget import Budget
from localsgd_client.privacy.gradients import PrivateGradients
from localsgd_client.privacy.hooks import OwnHook
from localsgd_client.privacy.ledger import Ledger
from localsgd_client.privacy.noise_length import NoiseLength
from localsgd_client.privacy.randomness import SecretRandom
from localsgd_client.privacy.sampling import People, PoissonLoader, Sampling
from localsgd_client.privacy.terms import Privacy
from localsgd_client.privacy.unprotected import Unprotected
from localsgd_common.errors import PrivacyError
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")


class Protection(Unprotected):
    """Holds a loop to one `backward` and one step for each Poisson sample, and pays for each."""

    def __init__(
        self,
        privacy: Privacy,
        ledger: Ledger,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        shared: Sequence[Tensor],
        rows: int,
        random: SecretRandom,
    ) -> None:
        """`shared` are the parameters that travel, and `rows` the length of the data set."""
        refusals.check_model(model)
        refusals.check_optimizers(optimizers)
        refusals.check_untrained(model, optimizers)
        self.budget = Budget(privacy, ledger)
        self.people = People(rows, privacy.people)
        self.count = self.budget.noisy_count(self.people.count, random)
        """The noisy number of people, which stands in for the true one wherever that would show."""
        if privacy.delta * self.people.count > 1:
            logger.warning("`delta` should be well below 1 / %d people", self.people.count)
        self._model = model
        self._plan = pb.Plan()
        self._is_closed = False
        self._gradients = PrivateGradients(model, privacy.clip, random)
        self._noise_length = NoiseLength(optimizers, shared)
        self._awaits_step = self._pass_has_stepped = False
        self._buffers: dict[str, Tensor] = {}
        self._hooks = ExitStack()
        self._hooks.callback(self._gradients.remove)
        self._hooks.callback(model.zero_grad)
        self._hooks.callback(ledger.close)
        for name, layer in model.named_modules():
            if hasattr(layer, "track_running_stats"):
                check = OwnHook(_check_statistics, name)
                self._hooks.enter_context(layer.register_forward_pre_hook(check))

    @property
    def epsilon(self) -> float:
        return self.budget.epsilon

    def close(self) -> None:
        """Give the model back to ordinary training, and the ledger to other runs."""
        self._is_closed = True
        self._hooks.close()

    def check_scheduler(self, scheduler: LRScheduler) -> None:
        refusals.check_scheduler(scheduler, self._plan)

    def sample(self, loader: object) -> PoissonLoader:
        return PoissonLoader(loader, self.people, self.count, self.expect)

    def begin_round(self, plan: pb.Plan, counted_steps: int) -> PrivacyError | None:
        refusals.check_plan(plan)
        self.budget.ledger.require_steps(counted_steps)
        self._plan = plan
        self._noise_length.begin(plan.drop_momentum)
        self._buffers = {name: each.clone() for name, each in self._lasting_buffers().items()}
        is_paid = self.budget.begin_round(plan.rounds - plan.round + 1, plan.rounds)
        return None if is_paid else self.budget.exhausted()

    def expect(self, sampling: Sampling, people: int, opens_pass: bool) -> None:
        """The loop is about to get a sample of this many people."""
        if self._is_closed:
            return
        if self._awaits_step:
            raise PrivacyError(
                "`privacy` needs a step after each batch, so gradients cannot be accumulated; "
                "raise the loader's `batch_size` instead"
            )
        self._pass_has_stepped &= not opens_pass
        if self._gradients.is_due and self._pass_has_stepped:
            raise PrivacyError(
                "a batch was skipped, and choosing among batches voids `privacy`; step on every "
                "one, since rows whose gradient is not finite are left out anyway"
            )
        self._gradients.expect(people, sampling.batch_size, partial(self._pay, sampling))

    def after_step(self) -> None:
        if not self._awaits_step:
            raise PrivacyError(
                "this step's gradient is not private; under `privacy`, take a batch from "
                "`run.batches(loader)` for each step, and call `backward` on its loss"
            )
        self._awaits_step, self._pass_has_stepped = False, True
        self._gradients.rest()
        self._noise_length.add_step(self._gradients.deviation)

    def flush(self) -> None:
        self.budget.ledger.flush()

    def clear_to_join(self, join: pb.Join) -> None:
        """Pay for the noisy count, and put it in place of the true one."""
        join.spent.CopyFrom(self._spent())
        join.examples = self.count
        join.evaluates &= self.budget.privacy.public_evaluation

    def clear_to_send(self, report: pb.Report) -> None:
        """Pay for what is about to leave, and take out of `report` all that has no noise."""
        report.spent.CopyFrom(self._spent())
        if report.steps:
            self._gradients.mixing.require_no_pairs()
            self._require_same_buffers()
            report.noise_squared = self._noise_length.take()
        report.compute_seconds = 0  # It would tell the sizes of the samples.
        may_evaluate = self.budget.privacy.public_evaluation
        if report.evaluation and not may_evaluate:
            scores = ", ".join(f"{each.name} {each.value:.4g}" for each in report.evaluation)
            logger.info("this evaluation stays at the site: %s", scores)
        for field, _ in report.ListFields():
            is_public = field.name == "spent" or (field.name == "evaluation" and may_evaluate)
            if field.message_type and not is_public:  # Metrics, sums and any others like them.
                report.ClearField(field.name)
        if not report.evaluation:
            report.evaluation_examples = 0

    def _spent(self) -> pb.Spent:
        """Flush the ledger, and return what it adds up to."""
        self.flush()
        return pb.Spent(epsilon=self.budget.epsilon, delta=self.budget.privacy.delta)

    def _pay(self, sampling: Sampling) -> float:
        self._awaits_step, plan = True, self._plan
        steps = plan.local_epochs * sampling.pass_steps or plan.local_steps
        return self.budget.spend(sampling.rate, steps)

    def _lasting_buffers(self) -> dict[str, Tensor]:
        """Return those of the `state_dict`. The others never leave, and are mostly caches."""
        return {
            f"{name}.{key}".lstrip("."): buffer
            for name, layer in self._model.named_modules()
            for key, buffer in layer.named_buffers(recurse=False)
            if key not in layer._non_persistent_buffers_set
        }

    def _require_same_buffers(self) -> None:
        for name, buffer in self._lasting_buffers().items():
            before = self._buffers.get(name, buffer)
            if not torch.equal(before.nan_to_num(), buffer.nan_to_num()):
                raise PrivacyError(
                    f"the buffer `{name}` changed during the round, and may hold data without "
                    "noise; keep it constant, or take out the layer that changes it"
                )


def _check_statistics(name: str, layer: nn.Module, _: Any) -> None:
    refusals.check_statistics(name, layer)
