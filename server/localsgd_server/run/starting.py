"""Where a run's learner comes from: the first weights, or the folder's last whole checkpoint."""

import asyncio
from dataclasses import dataclass

import torch

from localsgd_common.errors import StorageError
from localsgd_common.model.layout import allocate
from localsgd_common.status import RoundRecord, Status
from localsgd_server.learning.learner import CustomParts, Learner, framings_for
from localsgd_server.learning.updates import Update
from localsgd_server.run.roster import Attendance, Roster
from localsgd_server.run.sessions import Sessions
from localsgd_server.storage import models
from localsgd_server.storage.folder import RunFolder
from localsgd_server.storage.migrations import upgrade_checkpoint
from localsgd_server.storage.recorder import Recorder


async def begin(
    folder: RunFolder,
    recorder: Recorder,
    sessions: Sessions,
    roster: Roster,
    parts: CustomParts,
    first: Update | None,
) -> Learner:
    """Return a new run's learner. Its model is the `init` file's, or else the `first` upload."""
    framings, initial = sessions.framings, sessions.take_initial()
    assert framings is not None
    layout, published = framings.layout, allocate(framings.snapshot.nbytes)

    def copy_in() -> None:
        if initial is not None:
            published[: layout.nbytes] = initial
        elif first:
            for piece in framings.change().pieces:
                published[piece.raw] = first.payload.read(piece.raw, torch.uint8)
        if first and layout.frozen_bytes:
            span = slice(layout.nbytes, framings.initial.nbytes)
            folder.checkpoints.save_frozen(first.payload.read(span, torch.uint8))

    await recorder.persist("the initial weights", copy_in, in_thread=True)
    await recorder.persist("the layout", lambda: models.store_layout(folder.history, layout))
    # The first optimizer that a process makes takes seconds of imports.
    learner = await asyncio.to_thread(Learner, folder.settings, framings, published, parts)
    names = roster.expected()
    learner.begin(
        {name: roster.sites[name].examples for name in names}, sessions.plain_rates(names)
    )
    return learner


@dataclass(frozen=True)
class Stored:
    """A run as its folder has it."""

    learner: Learner
    version: int
    record: RoundRecord | None
    status: Status | None
    """What it last showed."""
    went_back: bool
    """No round has been committed since the last rollback."""


def resume(
    folder: RunFolder, recorder: Recorder, sessions: Sessions, roster: Roster, parts: CustomParts
) -> Stored | None:
    """Return the run that the folder holds, if any, and bring back its roster and its traffic."""
    history, checkpoints = folder.history, folder.checkpoints
    latest, layout = checkpoints.latest(), models.stored_layout(history)
    recorded = history.last_round()
    if latest is None or layout is None:
        if latest:
            raise StorageError(
                f"{folder.directory} has checkpoints, but its history is gone; restore "
                "history.db, or use a new folder"
            )
        if recorded:
            raise StorageError(f"every checkpoint in {checkpoints.folder} is damaged")
        checkpoints.discard_after(-1)  # The write of the first model may have been cut.
        if init := folder.settings.init:
            roster.begin_from(models.unprotected(init))
        return None
    round, state = latest
    if layout.frozen_bytes:
        checkpoints.frozen()  # If it is damaged, say so now and not after the last round.
    if recorded > round:
        recorder.note(
            "storage", None, f"the checkpoint of round {recorded} is damaged; using round {round}"
        )
        folder.reopen(round)
    elif recorded < round - 1:
        lacking = f"rounds {recorded + 1} to {round - 1}"
        recorder.note("storage", None, f"history.db is older than the model, and lacks {lacking}")
        models.set_results_aside(folder.directory, recorded)  # Their scores are gone.
    checkpoints.discard_after(round)
    framings = framings_for(layout, folder.settings)
    upgrade_checkpoint(round, state, framings, history)
    record = RoundRecord.model_validate(state["record"]) if state["record"] else None
    if record and recorded < round:
        history.add_round(record)
    learner = Learner(folder.settings, framings, state["published"], parts)
    went_back = learner.restore(state, folder.progress.rollbacks)

    document = history.document("status")
    status = Status.model_validate_json(document) if document else None
    shown = status.clients if status else []
    roster.restore(Attendance.model_validate(state["attendance"]), shown)
    if not folder.progress.delivered:
        roster.confirm(())
    sessions.resume(framings, shown)
    return Stored(learner, state["version"], record, status, went_back)
