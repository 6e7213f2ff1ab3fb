"""What the callbacks for Lightning and for Hugging Face's Trainer have in common.

Under a trainer a round ends between two batches, not inside `optimizer.step()`, because only there
can the trainer's own validation run. The trainer also validates and saves at moments of its own,
in mid-round. For those the model is lent the weights with which the round began.
"""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience, read_welcome
from localsgd_client.model.sharded import fsdp_modules
from localsgd_client.run import Run, join
from localsgd_client.trainer_origin import Origin
from localsgd_client.trainer_progress import Progress, measure_progress
from localsgd_client.training.ranks import ranks_of
from localsgd_client.training.stall import StallWatch
from localsgd_common.errors import ModelError, PrivacyError, SettingsError
from localsgd_common.limits import MAX_METRIC_NAME, MAX_METRICS
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")

Validate = Callable[[], Mapping[str, SupportsFloat]]


class TrainerRun:
    """Joins when a trainer starts, paces its rounds, and leaves when it ends."""

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        examples: int | None = None,
        submodule: str = "",
        **options: Any,
    ) -> None:
        """Take the arguments of `localsgd.join`, without the model, optimizer and scheduler.

        Args:
            examples: Default: the length of the training data set.
            submodule: The name of the part to share, such as `net`. Default: the whole model.
        """
        try:
            call = inspect.signature(join).bind(target, None, None, examples=examples, **options)
        except TypeError as error:
            raise SettingsError(f"{type(self).__name__}: {error}") from None
        call.apply_defaults()
        self._arguments = call.arguments
        if options.get("privacy") is not None:
            raise PrivacyError(
                f"{type(self).__name__} does not support `privacy`, because the trainer chooses "
                "the batches; call `localsgd.join` in a plain loop over `run.batches`"
            )
        if "scheduler" in options:
            raise SettingsError("the callback follows the trainer's schedulers; omit `scheduler`")
        self.run: Run | None = None
        """The run, from the moment training starts."""
        self._target, self._examples, self._submodule = target, examples, submodule
        self._options = options
        self._epoch_steps: int | None = None
        """The optimizer steps in one pass over the training data, if that has a length."""
        self._global: list[Tensor] = []
        self._holds_global = False
        self._warned_of_metrics = False
        self._undo = contextlib.ExitStack()
        """Takes back every change to the trainer."""

    def close(self) -> None:
        """Leave the run, with the last global weights in the model, and let go of the trainer."""
        if self.run:
            self.run.leave()
            self._hand_over_if_done()
        self._undo.close()

    # Joining and ending

    def _read_welcome(self, model: nn.Module, processes: int) -> pb.Welcome:
        """Ask the coordinator for the run's terms, without joining."""
        given = self._arguments
        endpoint = Endpoint.parse(self._target, given["name"], given["insecure"])
        with contextlib.closing(ranks_of(model, self._group(processes))) as ranks:
            return ranks.first(lambda: read_welcome(endpoint, Patience(given["connect_timeout"])))

    def _join(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        loader: Any,
        processes: int,
        validate: Validate | None,
        **defaults: Any,
    ) -> None:
        """`validate` runs the trainer's validation. `defaults` are further arguments of `join`."""
        if fsdp_modules(model):  # A trainer's own checkpoints and validation would see shards.
            raise ModelError(
                f"{type(self).__name__} does not support the trainer's FSDP strategies; use DDP, "
                "or call `localsgd.join` in a plain loop with `fully_shard`"
            )
        examples = size_of(loader) if self._examples is None else self._examples
        if examples is None:
            raise SettingsError("the training data has no length, so give `examples`")
        try:
            model = model.get_submodule(self._submodule)
        except AttributeError as error:
            raise SettingsError(f"`submodule`: {error}") from None
        options = defaults | self._options | {"process_group": self._group(processes)}
        if evaluate := options.get("evaluate"):
            options["evaluation_examples"] = self._options.get("evaluation_examples")
            options["evaluate"] = self._as_global()(evaluate)
        elif validate:
            options["evaluate"] = self._as_global()(lambda _: self._reportable(validate()))
        options["on_model"] = functools.partial(self._on_model, options.get("on_model"))
        self.run = None
        self.run = join(self._target, model, optimizers, examples=examples, **options)
        site = self._site = self.run._participant
        site.is_paced = site.sees_passes = True
        self._stalls = StallWatch(site.optimizers, "batches")
        self._steps_seen, self._pass_is_open = site.steps.taken, False
        self._keep_global()
        self._hand_over_if_done()

    def _group(self, processes: int) -> Any:
        world = distributed.group.WORLD if processes > 1 else None
        return self._options.get("process_group", world)

    @property
    def _is_training(self) -> bool:
        """Whether the site has joined, and has neither finished nor left."""
        return self.run is not None and self._site.training

    def _end(self, cause: str, advice: str) -> None:
        """The trainer has stopped. If the run has not, raise with `cause` and `advice`."""
        run, is_early = self.run, self.run is None or self._is_training
        self.close()
        if is_early:
            when = f"after round {run.round} of {run.rounds}" if run else "before it had joined"
            raise SettingsError(
                f"the trainer {cause} {when}, so the model is not the final one; {advice}. "
                "To go early on purpose, call the callback's `run.leave()`"
            )

    # Rounds

    def _after_batch(self, *, ends_pass: bool) -> None:
        """End the round if it is due. The trainer is between batches, with no gradients pending."""
        site = self._site
        self._pass_is_open = True
        self._stalls.turn(site.steps.taken)
        if site.training and site.steps.taken != self._steps_seen:
            self._steps_seen = site.steps.taken
            site.after_step()
        if ends_pass:
            self._after_pass()
        self._hand_over_if_done()

    def _after_pass(self) -> None:
        """The data has ended. A second call for the same pass does nothing."""
        if self._pass_is_open and self._site.training:
            self._pass_is_open = False
            self._site.after_pass()
        self._hand_over_if_done()

    def _keep_in_step(self, scheduler: object) -> None:
        """Have the run follow a scheduler that the trainer steps, if it is one of torch's."""
        if self.run and isinstance(scheduler, LRScheduler):
            self.run.keep_in_step(scheduler)

    def _progress(self) -> Progress:
        assert self.run is not None
        return measure_progress(self._site.schedule, self.run.step, self._epoch_steps)

    # The global model

    def _origin(self) -> Origin:
        plan = self._site.schedule.plan
        return Origin(self._site.keeper.file.path.stem, plan.rollbacks, plan.round)

    def _on_model(self, on_model: Callable[[nn.Module], object] | None, model: nn.Module) -> None:
        if self.run:
            self._keep_global()
        if on_model:
            with self._as_global():
                on_model(model)

    def _keep_global(self) -> None:
        """Copy the global weights. A download may overwrite the connection's own at any time."""
        tensors = self._site.weights.moving()
        self._global = self._global or [torch.empty_like(each, device="cpu") for each in tensors]
        _copy(self._global, tensors)

    def _hand_over_if_done(self) -> None:
        """Once out of the run, leave the last global weights in the model, for the trainer."""
        site = self._site
        if self._global and not site.training:
            site.end_loop()
            if not site.finished:
                with contextlib.suppress(ModelError):  # The user has made another model of it.
                    _copy(site.weights.moving(), self._global)
            self._global = []

    @contextlib.contextmanager
    def _as_global(self) -> Iterator[None]:
        """Note that the model holds the global weights, so that they need not be lent to it."""
        before, self._holds_global = self._holds_global, True
        try:
            yield
        finally:
            self._holds_global = before

    @contextlib.contextmanager
    def _lending_global(self) -> Iterator[None]:
        """Give the model the last global weights, and afterwards its own again."""
        if self._holds_global or not self._global:
            yield
            return
        own = [each.detach().to("cpu", copy=True) for each in self._site.weights.moving()]
        _copy(self._site.weights.moving(), self._global)
        try:
            with self._as_global():
                yield
        finally:
            _copy(self._site.weights.moving(), own)

    def _show_global_to(self, owner: object, method: str) -> None:
        """Make a method of the trainer, with every hook that it calls, see the global model."""
        self._replace(owner, method, self._lending_global()(getattr(owner, method)))

    def _replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of one object until the trainer ends."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _reportable(self, metrics: Mapping[str, SupportsFloat]) -> dict[str, SupportsFloat]:
        """A trainer may log more than the coordinator takes, which is no reason to stop."""
        names = [name for name in metrics if len(name) <= MAX_METRIC_NAME][:MAX_METRICS]
        if len(names) < len(metrics) and not self._warned_of_metrics:
            self._warned_of_metrics = True
            logger.warning(
                "the coordinator takes %d metrics, with names of up to %d characters, so it will "
                "not get %s",
                MAX_METRICS,
                MAX_METRIC_NAME,
                ", ".join(name for name in metrics if name not in names),
            )
        return {name: metrics[name] for name in names}


def size_of(loader: Any) -> int | None:
    """Return how many examples a loader's data set has, if it says."""
    try:
        return len(loader.dataset)
    except (AttributeError, TypeError):
        return None


def early_stopping_refusal(callback: object, metric: object) -> SettingsError:
    return SettingsError(
        f"{type(callback).__name__} would stop this site alone, with a model that is not the "
        "final one. Remove it, and let the coordinator stop every site on their pooled score:\n"
        f"    localsgd server --metric {metric} --patience 3 --evaluate-every 1"
    )


def _copy(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    with torch.inference_mode():  # A tensor made in this mode can be written only in it.
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
