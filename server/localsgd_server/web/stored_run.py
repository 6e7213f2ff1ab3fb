"""A run's folder behind the HTTP front, with no coordinator."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from localsgd_common.errors import SettingsError
from localsgd_common.status import Status
from localsgd_server.storage.stored_status import read_status


@dataclass(frozen=True)
class StoredRun:
    directory: Path

    def status(self) -> Status:
        return read_status(self.directory)

    def change(self, changes: object = None) -> NoReturn:
        raise SettingsError("this dashboard only reads the run; `localsgd server` trains it")

    pause = resume = stop = change

    async def export(self, path: Path) -> None:
        await asyncio.to_thread(self._export, path)

    def _export(self, path: Path) -> None:
        from localsgd_server.storage.models import export_model  # Only a download needs torch.

        export_model(self.directory, path)
