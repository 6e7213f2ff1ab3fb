"""`join`, and the handle that it gives to a training loop."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar, cast

from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience, parse_config, read_config
from localsgd_client.oversight.log import noting_refusals
from localsgd_client.policy import Policy
from localsgd_client.privacy.terms import Privacy
from localsgd_client.training import forms
from localsgd_client.training.loops import Loops
from localsgd_client.training.metrics import Evaluate
from localsgd_client.training.pace import unwrap_scheduler
from localsgd_client.training.participant import Participant
from localsgd_client.training.ranks import ranks_of
from localsgd_client.training.site import Site, bound_by_policy
from localsgd_common.errors import SettingsError
from localsgd_common.limits import MAX_EXAMPLES

Batch = TypeVar("Batch")
RECONNECT_SECONDS = 24 * 3600.0


class Run:
    """A client's place in a run. The `with` block lasts until the run ends, or until `leave`."""

    def __init__(self, participant: Participant) -> None:
        self._participant = participant
        self._schedule = participant.schedule
        self._loops = Loops(participant)

    @property
    def finished(self) -> bool:
        """Training is over, and the model holds the final global weights."""
        self._loops.poll()
        return self._participant.finished

    @property
    def round(self) -> int:
        """How many rounds had been committed when the model last took the global weights."""
        return self._schedule.plan.round - 1

    @property
    def rounds(self) -> int:
        return self._schedule.plan.rounds

    @property
    def local_steps(self) -> int:
        """H for the round under way."""
        return self._schedule.plan.local_steps

    @property
    def local_epochs(self) -> int | None:
        """The passes over the data in the round under way, if they take the place of H."""
        return self._schedule.plan.local_epochs or None

    @property
    def step(self) -> int:
        """How many optimizer steps into the run this client is. A restart does not reset it."""
        return self._schedule.steps_before if self._participant.finished else self._schedule.step

    @property
    def total_steps(self) -> int | None:
        """What `step` will be at the end, if H stays; None if rounds are epochs or seconds."""
        return self._schedule.total_steps

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1, however its rounds are measured."""
        return 1.0 if self._participant.finished else self._schedule.progress

    @property
    def epoch(self) -> int:
        """How many passes over its data into the run this client is."""
        return self._schedule.epoch

    @property
    def total_epochs(self) -> int | None:
        """What `epoch` will be at the end; None unless the run has `local_epochs`."""
        return self._schedule.total_epochs

    @property
    def config(self) -> dict[str, Any]:
        """The run's `config` table, as it stands in the round under way."""
        return parse_config(self._schedule.plan.config)

    @property
    def best_round(self) -> int | None:
        """The round whose model has scored best so far, if the coordinator has picked one."""
        return self._participant.best_round

    @property
    def epsilon(self) -> float | None:
        """Under `privacy`, what this site's data has spent, in this run and in earlier ones."""
        return self._participant.protection.epsilon

    @property
    def state_file(self) -> Path:
        """Where this client keeps its private tensors, if it has any."""
        return self._participant.keeper.file.path

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        """The direction, bytes done and bytes in all of a transfer under way."""
        return self._participant.exchange.transfer

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycle through `loader` until training ends. A distributed sampler is told each epoch.

        Inside a loop over `epochs`, this is one pass, which stops short if training ends.
        Under `privacy`, the batches are Poisson samples of the loader's data set.
        """
        return self._loops.batches(self._participant.protection.sample(loader))

    def epochs(self) -> Iterator[int]:
        """Count epochs until training ends. Each turn of the loop is one pass over the data.

        Under `local_epochs`, a round ends when the next epoch is asked for.
        """
        return self._loops.epochs()

    def keep_in_step(self, scheduler: LRScheduler) -> None:
        """Do as `scheduler=` does, for a scheduler that is built after `join`."""
        self._participant.protection.check_scheduler(unwrap_scheduler(scheduler))
        self._loops.keep_in_step(scheduler)

    def log(self, **metrics: SupportsFloat) -> None:
        """Report numbers such as the loss. The coordinator gets each one's mean over the round.

        A round ends inside `optimizer.step()`, so what is logged after that counts in the next.
        """
        for name, value in metrics.items():
            self._participant.log.add(name, value)

    def load_best(self) -> None:
        """Once training is over, load the model of `best_round`. It needs `keep_best`."""
        self._participant.load_best()

    def leave(self) -> None:
        """Go before the end, on purpose, with the last global weights in the model.

        No round waits for this client, and its loops stop.
        """
        self._participant.leave()

    def close(self) -> None:
        """End the `with` block by hand. Raise if the run goes on, unless `leave` came first."""
        is_early = self._participant.training
        self._participant.close()
        if is_early:
            raise forms.ended_early(self.round, self.rounds)
        self._loops.check_ending()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._participant.close()


@noting_refusals()
def join(
    target: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    examples: int,
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    name: str | None = None,
    insecure: bool = False,
    evaluate: Evaluate | None = None,
    evaluation_examples: int | None = None,
    on_model: Callable[[nn.Module], object] | None = None,
    keep_best: bool = False,
    private: Sequence[str] = (),
    private_from: str | os.PathLike[str] | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    privacy: Privacy | None = None,
    policy: Policy | str | os.PathLike[str] | None = None,
    process_group: "distributed.ProcessGroup | None" = None,
    connect_timeout: float = 60.0,
    reconnect_timeout: float = RECONNECT_SECONDS,
) -> Run:
    """Join a run, and return once `model` holds the global weights.

    From then on, every H-th `optimizer.step()` averages `model` with the other clients.

    Args:
        target: An invite file; or HOST:PORT, with `name` and `insecure`.
        optimizer: One optimizer; or a list, in the order in which the loop steps them.
        examples: How many training examples this client has, which sets its weight.
        scheduler: One or more that the loop steps. After a restart they catch up with the run.
        evaluate: Takes the global model and returns a dict of metrics on held-out data.
        evaluation_examples: The weight of those metrics. Default: `examples`.
        on_model: Called with the global model after each round, and after `evaluate`.
        keep_best: Hold a copy of the best global model, for `Run.load_best`.
        private: Name patterns, such as `head.*`, of tensors that never leave this client.
        private_from: An earlier run's `Run.state_file`, or its folder, to start those tensors from.
        state_dir: A folder in which optimizer and algorithm state outlive a restart. Private
            tensors do so without one, in the user's state folder.
        privacy: Train by DP-SGD within this budget. Logs and evaluations then stay here.
        policy: What this site demands of the run, or a TOML file that says so.
        process_group: The ranks that are this one client. Default: those of a DDP `model`.
        connect_timeout: Seconds to wait for a coordinator that is not up yet.
        reconnect_timeout: Seconds to wait for one that has gone away.
    """
    endpoint = Endpoint.parse(target, name, insecure)
    optimizers = _several(optimizer)
    schedulers = [] if scheduler is None else list(map(unwrap_scheduler, _several(scheduler)))
    for key, function in (("evaluate", evaluate), ("on_model", on_model)):
        if not (function is None or callable(function)):
            raise SettingsError(f"`{key}` must be a function of the model, not {function!r}")
    if not (privacy is None or isinstance(privacy, Privacy)):
        raise SettingsError(f"`privacy` must be a `localsgd.Privacy(epsilon=…)`, not {privacy!r}")
    site = Site(
        model=model,
        optimizers=cast(tuple[Optimizer, ...], optimizers),
        examples=_count("examples", examples),
        evaluate=evaluate,
        evaluation_examples=(
            0 if evaluation_examples is None else _count("evaluation_examples", evaluation_examples)
        ),
        on_model=on_model,
        keep_best=keep_best,
        private=(private,) if isinstance(private, str) else tuple(private),
        private_from=Path(private_from) if private_from else None,
        state_dir=Path(state_dir) if state_dir else None,
        privacy=privacy,
        policy=Policy.of(policy),
    )
    if not optimizers:
        raise SettingsError("`optimizer` is an empty list")
    patience = Patience(connect_timeout, reconnect_timeout)
    return enter(site, endpoint, patience, schedulers, process_group)


def enter(
    site: Site,
    endpoint: Endpoint,
    patience: Patience,
    schedulers: Sequence[LRScheduler] = (),
    process_group: "distributed.ProcessGroup | None" = None,
) -> Run:
    """Do as `join` does, with arguments that have been checked."""
    site = bound_by_policy(site, endpoint)
    participant = Participant(site, ranks_of(site.model, process_group))
    try:
        participant.join(endpoint, patience)
        run = Run(participant)
        for each in schedulers:
            run.keep_in_step(each)
    except BaseException:
        participant.close()
        raise
    return run


def config(
    target: str | os.PathLike[str],
    *,
    name: str | None = None,
    insecure: bool = False,
    policy: Policy | str | os.PathLike[str] | None = None,
    connect_timeout: float = 60.0,
) -> dict[str, Any]:
    """Return the run's `config` table without joining. The arguments are those of `join`."""
    patience = Patience(connect_timeout, connect_timeout)
    return read_config(Endpoint.parse(target, name, insecure), patience, Policy.of(policy))


def _several(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def _count(name: str, value: int) -> int:
    try:
        if 1 <= operator.index(value) <= MAX_EXAMPLES:
            return operator.index(value)
    except TypeError:
        pass
    raise SettingsError(
        f"`{name}` must be a whole number from 1 to {MAX_EXAMPLES:,}, not {value!r}"
    )
