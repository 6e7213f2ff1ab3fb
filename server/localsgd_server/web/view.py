"""What the HTTP front needs of a run, and of a hub."""

from pathlib import Path
from typing import Any, Protocol

from localsgd_common.hub import QueuedRun, StandingSite, Submission
from localsgd_common.status import Status


class RunView(Protocol):
    """Every method is called on the event loop. A refusal is a `localsgd_common.errors.Error`."""

    @property
    def directory(self) -> Path: ...

    def status(self) -> Status: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def stop(self) -> None: ...

    def change(self, changes: dict[str, Any]) -> None:
        """Give these settings new values, for the rounds that have not begun.

        Names that `config` leaves out keep their values.
        """

    async def export(self, path: Path) -> None:
        """Write the last committed model to `path`, as safetensors."""


class HubView(Protocol):
    """What the HTTP front needs of a hub, on the same terms. Names come from outside, unchecked."""

    @property
    def directory(self) -> Path: ...

    def runs(self) -> list[QueuedRun]:
        """Return every run in the order of the queue, without opening any run's folder."""

    def sites(self) -> list[StandingSite]: ...

    def submit(self, submission: Submission) -> list[QueuedRun]:
        """Queue it whole or not at all. Files in its settings are names within HUB/files."""

    def cancel(self, name: str) -> list[QueuedRun]:
        """Cancel a run, or what is left of a sweep, and return what was cancelled."""

    def folder(self, name: str) -> Path | None:
        """Return the folder of a run that has begun, or None for any other name."""

    def live(self) -> RunView | None:
        """Return the run that is open. It is in `folder` of its name, and ends at any `await`."""
