"""What the HTTP front needs of a run."""

from pathlib import Path
from typing import Any, Protocol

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
