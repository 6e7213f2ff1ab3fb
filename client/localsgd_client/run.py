"""`join`, and the handle that it gives to a training loop."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar, cast

from torch import distributed, nn
from torch.optim import Optimizer

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience, parse_config, read_config
from localsgd_client.training import forms
from localsgd_client.training.loops import Loops
from localsgd_client.training.metrics import Evaluate
from localsgd_client.training.participant import Participant, Site
from localsgd_client.training.ranks import ranks_of
from localsgd_common.errors import SettingsError
from localsgd_common.limits import MAX_EXAMPLES

Batch = TypeVar("Batch")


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
        participant = self._participant
        return self._schedule.steps_before + (
            0 if participant.finished else participant.steps.at_most
        )

    @property
    def total_steps(self) -> int | None:
        """What `step` will be at the end, if H stays; None if rounds are epochs or seconds."""
        return self._schedule.total_steps

    @property
    def epoch(self) -> int:
        """How many passes over its data into the run this client is."""
        return self._loops.epoch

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
    def transfer(self) -> tuple[str, int, int] | None:
        """The direction, bytes done and bytes in all of a transfer under way."""
        return self._participant.exchange.transfer

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycle through `loader` until training ends. A distributed sampler is told each epoch.

        Inside a loop over `epochs`, this is one pass, which stops short if training ends.
        """
        return self._loops.batches(loader)

    def epochs(self) -> Iterator[int]:
        """Count epochs until training ends. Each turn of the loop is one pass over the data.

        Under `local_epochs`, a round ends when the next epoch is asked for.
        """
        return self._loops.epochs()

    def log(self, **metrics: SupportsFloat) -> None:
        """Report numbers such as the loss. The coordinator gets each one's mean over the round.

        A round ends inside `optimizer.step()`, so what is logged after that counts in the next.
        """
        for name, value in metrics.items():
            self._participant.log.add(name, value)

    def leave(self) -> None:
        """Go before the end, on purpose. No round waits for this client, and its loops stop."""
        self._participant.close()

    def close(self) -> None:
        """End the `with` block by hand. Raise if the run goes on, unless `leave` came first."""
        is_early = self._participant.training
        self.leave()
        if is_early:
            raise forms.ended_early(self.round, self.rounds)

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
            self.leave()


def join(
    target: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    examples: int,
    name: str | None = None,
    insecure: bool = False,
    evaluate: Evaluate | None = None,
    evaluation_examples: int | None = None,
    on_model: Callable[[nn.Module], object] | None = None,
    private: Sequence[str] = (),
    state_dir: str | os.PathLike[str] | None = None,
    process_group: "distributed.ProcessGroup | None" = None,
    connect_timeout: float = 60.0,
    reconnect_timeout: float = 24 * 3600.0,
) -> Run:
    """Join a run, and return once `model` holds the global weights.

    From then on, every H-th `optimizer.step()` averages `model` with the other clients.

    Args:
        target: An invite file; or HOST:PORT, with `name` and `insecure`.
        optimizer: One optimizer; or a list, in the order in which the loop steps them.
        examples: How many training examples this client has, which sets its weight.
        evaluate: Takes the global model and returns a dict of metrics on held-out data.
        evaluation_examples: The weight of those metrics. Default: `examples`.
        on_model: Called with the global model after each round, and after `evaluate`.
        private: Name patterns, such as `head.*`, of tensors that never leave this client.
        state_dir: A folder in which optimizer and algorithm state outlive a restart.
        process_group: The ranks that are this one client. Default: those of a DDP `model`.
        connect_timeout: Seconds to wait for a coordinator that is not up yet.
        reconnect_timeout: Seconds to wait for one that has gone away.
    """
    endpoint = Endpoint.parse(target, name, insecure)
    optimizers = tuple(optimizer) if isinstance(optimizer, list | tuple) else (optimizer,)
    site = Site(
        model,
        cast(tuple[Optimizer, ...], optimizers),
        _count("examples", examples),
        evaluate,
        0 if evaluation_examples is None else _count("evaluation_examples", evaluation_examples),
        (private,) if isinstance(private, str) else tuple(private),
        Path(state_dir) if state_dir else None,
        on_model,
    )
    if not optimizers:
        raise SettingsError("`optimizer` is an empty list")
    participant = Participant(site, ranks_of(model, process_group))
    try:
        participant.join(endpoint, Patience(connect_timeout, reconnect_timeout))
    except BaseException:
        participant.close()
        raise
    return Run(participant)


def config(
    target: str | os.PathLike[str],
    *,
    name: str | None = None,
    insecure: bool = False,
    connect_timeout: float = 60.0,
) -> dict[str, Any]:
    """Return the run's `config` table without joining. The arguments are those of `join`."""
    patience = Patience(connect_timeout, connect_timeout)
    return read_config(Endpoint.parse(target, name, insecure), patience)


def _count(name: str, value: int) -> int:
    try:
        if 1 <= operator.index(value) <= MAX_EXAMPLES:
            return operator.index(value)
    except TypeError:
        pass
    raise SettingsError(
        f"`{name}` must be a whole number from 1 to {MAX_EXAMPLES:,}, not {value!r}"
    )
