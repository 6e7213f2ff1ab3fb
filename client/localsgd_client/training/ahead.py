"""Under `overlap`, the steps that a site takes while its update travels. See `update/overlap`."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.connection.outgoing import copy_of
from localsgd_client.model.weights import Weights
from localsgd_client.training.local_state import LocalState, Values
from localsgd_client.training.master_weights import masters_following
from localsgd_common.update.overlap import Lead
from localsgd_protos import training_pb2 as pb


class Ahead:
    """Moves one rank's weights through a round: `prepare`, `begin`, `set_aside`, `rewind`, `merge`.

    Between the last two the site is as it was when it sent, so it takes the global model, shows it
    and notes its private tensors exactly as it would without `overlap`.
    """

    def __init__(
        self, weights: Weights, optimizers: Sequence[Optimizer], local: LocalState
    ) -> None:
        self._weights, self._optimizers, self._local = weights, optimizers, local
        self._lead: Lead | None = None
        self._private_as_sent: Values = {}
        self._aside: tuple[Tensor, Values] | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether a whole round's steps wait for their model."""
        return self._aside is not None

    def prepare(self, plan: pb.Plan, model: Tensor) -> None:
        """Make the forecast. Once the update has gone, a download may overwrite `model`."""
        weights = self._weights
        self._lead = Lead(weights.layout, plan, copy_of(weights), model, self._lead)

    def begin(self) -> Tensor:
        """Load the weights to step on from, and return their bytes."""
        assert self._lead is not None
        self._private_as_sent = self._local.copy_private()
        if self._lead.plan.drop_momentum:
            self._local.drop_momentum()
        with masters_following(self._optimizers):
            self._weights.load(self._lead.start)
        return self._lead.start

    def set_aside(self) -> bool:
        """A round's steps have ended. If they were taken ahead, keep them and return True."""
        if self._lead:
            self._weights.capture()
            self._aside = copy_of(self._weights), self._local.copy_private()
        return self.is_waiting

    def rewind(self) -> None:
        """Give the private tensors the values that go with the coming model."""
        self._local.load_private(self._private_as_sent)
        self._private_as_sent = {}

    def merge(self, model: Tensor) -> None:
        """Load `model` with the steps that were set aside added to it."""
        assert self._lead is not None and self._aside is not None
        (own, private), self._aside = self._aside, None
        self._lead.merge(own, model)
        with masters_following(self._optimizers):
            self._weights.load(own)
            self._local.load_private(private)

    def drop(self) -> None:
        """The next steps begin from the global model."""
        self._lead = self._aside = None
