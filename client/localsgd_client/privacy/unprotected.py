"""What a site without `privacy` has in place of a `Protection`. It needs no Opacus."""

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from localsgd_common.errors import PrivacyError
from localsgd_protos import training_pb2 as pb


class Unprotected:
    """Allows everything, and costs nothing."""

    @property
    def epsilon(self) -> float | None:
        """What the site's data has spent, in this run and in earlier ones."""
        return None

    def close(self) -> None:
        """Nothing leaves the site from now on."""

    def check_scheduler(self, scheduler: LRScheduler) -> None:
        """Raise if this scheduler could carry the data into the steps."""

    def sample(self, loader: Iterable[Any]) -> Iterable[Any]:
        """Return the batches to train on."""
        return loader

    def begin_round(self, plan: pb.Plan, counted_steps: int) -> PrivacyError | None:
        """The round's steps are about to begin. Return why they cannot be paid for, if so."""
        return None

    def after_step(self) -> None:
        """Raise if the step that has just been taken was not paid for."""

    def flush(self) -> None:
        """Put what has been spent on disk, before anything that the steps shaped goes there."""

    def clear_to_join(self, join: pb.Join) -> None:
        """Make `join` fit to send."""

    def clear_to_send(self, report: pb.Report) -> None:
        """Make `report` fit to send, with the update that it heads."""
