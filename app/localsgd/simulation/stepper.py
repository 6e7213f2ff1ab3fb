"""What the ways of taking a group of simulated clients' local steps have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from localsgd.simulation.problem import Batch
from localsgd_client.training.tally import Tally
from localsgd_common.model.layout import FROZEN, Layout
from localsgd_protos import training_pb2 as pb


@dataclass(frozen=True)
class GroupRound:
    """One round of several clients. Tensors have a row for each."""

    clients: Sequence[int]
    starts: Sequence[pb.Start]
    reports: Sequence[pb.Report]
    """Their reports, in which the stepper describes the steps."""
    snapshot: Tensor
    """The bytes of the global model."""
    data: Tensor
    """Their models as the layout's bytes, to be trained in place."""
    weights: Tensor
    """The parameters within `data`."""
    steps: int
    batches: Iterable[Batch]
    shift: Tensor | None
    """Each gradient becomes gradient + shift + proximal · weights."""
    proximal: float
    mean_gradients: Tensor | None
    """Where to leave each one's mean gradient without that term, if it is wanted."""
    spikes: Mapping[int, Tensor]
    """For any step that is to go wild, what each one's gradient is multiplied by."""

    def describe_all(self, tally: Tally) -> None:
        """Fill in the reports of clients who all took the steps in `tally`."""
        tally.describe(steps := pb.Report())
        for report in self.reports:
            report.MergeFrom(steps)


class Stepper(ABC):
    """A way to take local steps. The defaults suit clients that keep nothing of their own."""

    group_size: int
    """How many clients it takes at once."""
    optimizer: torch.optim.Optimizer
    """One like those of the clients."""

    @abstractmethod
    def train(self, work: GroupRound) -> Tensor:
        """Take the steps, and return each client's mean loss."""

    def restart(self, client: int) -> None:  # noqa: B027
        """Drop a client's optimizer state."""

    def roll_back(self, client: int) -> None:  # noqa: B027
        """Drop its optimizer state, and undo its last round's changes to its private tensors."""

    def personal_models(self, published: Tensor) -> list[nn.Module]:
        """Return each client's model if it has private tensors. The rest follows `published`."""
        return []


def stacked_views(layout: Layout, vectors: Tensor) -> dict[str, Tensor]:
    """Return each parameter's view, with a leading axis of clients, in rows of vectors."""
    sizes = [slot.size // slot.dtype.itemsize for slot in layout.parameters]
    parts = zip(layout.parameters, vectors.split(sizes, 1), strict=True)
    return {slot.name: part.view(len(part), *slot.shape) for slot, part in parts}


def bind(model: nn.Module, layout: Layout, data: Tensor) -> None:
    """Make the model's shared tensors views of `data`."""
    tensors = model.state_dict(keep_vars=True)
    for slot in layout.slots:
        if slot.kind != FROZEN:
            tensors[slot.name].data = slot.view(data)


def is_stateless(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is SGD that carries nothing from one step to the next."""
    groups = optimizer.param_groups
    return type(optimizer) is torch.optim.SGD and not any(
        group["momentum"] or group["maximize"] or group["fused"] for group in groups
    )
