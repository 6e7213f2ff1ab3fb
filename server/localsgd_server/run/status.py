"""A live run as operators see and steer it."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from localsgd_common.status import ClientState, ClientStatus, RunState, Status
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.coordinator import Coordinator
from localsgd_server.storage.models import export_model
from localsgd_server.storage.stored_status import latest_metrics
from localsgd_server.transport.connection import Peer


class LiveRun:
    """Use it on the coordinator's event loop."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self.directory = coordinator.folder.directory
        self.earlier_reason: Callable[[], str | None] = lambda: None
        """What holds the run up before clients can join, such as agreeing on a schema."""

    def pause(self) -> None:
        self.coordinator.set_paused(True)

    def resume(self) -> None:
        self.coordinator.set_paused(False)

    def stop(self) -> None:
        self.coordinator.stop("stopped by the operator")

    def change(self, rounds: int | None, local_steps: int | None) -> None:
        changes = {"rounds": rounds, "local_steps": local_steps}
        self.coordinator.change({key: value for key, value in changes.items() if value is not None})

    async def export(self, path: Path) -> None:
        await asyncio.to_thread(export_model, self.directory, path)

    def status(self) -> Status:
        coordinator = self.coordinator
        settings, learner, record = coordinator.settings, coordinator.learner, coordinator.record
        state, reason = self._state()
        steps = settings.local_steps if isinstance(settings.local_steps, int) else 0
        status = Status(
            state=state,
            reason=reason,
            round=coordinator.committed,
            rounds=settings.rounds,
            local_steps=learner.plan.local_steps if learner else steps,
            algorithm=settings.algorithm,
            metrics=latest_metrics(coordinator.logged, coordinator.scoreboard.metrics),
            evaluation=coordinator.scoreboard.latest,
            best_round=coordinator.scoreboard.best_round,
            decision=coordinator.decision,
            round_seconds=coordinator.round_seconds,
            model_bytes=learner.model.layout.nbytes if learner else None,
            clients=[
                self._client(coordinator.desk.peer(name))
                for name in sorted(coordinator.rounds.members)
            ],
        )
        if record:
            status.heterogeneity = record.heterogeneity
            status.heterogeneity_biased = record.heterogeneity_biased
            status.drift, status.advice = record.drift, record.advice
            if settings.round_seconds or coordinator.rounds.final:
                status.local_steps = record.local_steps
        if state == "training" and coordinator.round_seconds:
            remaining = 0 if coordinator.rounds.final else settings.rounds - coordinator.committed
            status.estimated_finish = time.time() + remaining * coordinator.round_seconds
        return status

    def _state(self) -> tuple[RunState, str]:
        coordinator, rounds = self.coordinator, self.coordinator.rounds
        if ending := coordinator.desk.ending:
            return "finished" if ending.cause == pb.End.FINISHED else "failed", ending.reason
        if coordinator.journal.problem:
            return "paused", coordinator.journal.problem
        if coordinator.paused:
            return "paused", "paused by the operator"
        if rounds.phase == "gathering":
            return "waiting", self.earlier_reason() or rounds.reason
        return "waiting" if rounds.stalled else "training", rounds.reason

    def _client(self, peer: Peer) -> ClientStatus:
        learner = self.coordinator.learner
        state, progress = self._activity(peer)
        return ClientStatus(
            name=peer.name,
            state=state,
            device=peer.device,
            examples=peer.examples,
            last_round=learner.counted_rounds.get(peer.name, 0) if learner else 0,
            bytes_up=peer.bytes_up,
            bytes_down=peer.bytes_down,
            progress=progress,
        )

    def _activity(self, peer: Peer) -> tuple[ClientState, float | None]:
        rounds, name = self.coordinator.rounds, peer.name
        member = rounds.members[name]
        if rounds.final and name in rounds.reported:
            return "finished", None
        if member.presence != "connected":
            return "left" if member.presence == "left" else "lost", None
        if member.late:
            return "late", None
        if name in rounds.reported:
            return "reported", None
        if not rounds.owes(name):
            return "idle", None
        if peer.upload:
            return "uploading", peer.upload.chunks / len(peer.upload.framing.chunks)
        if peer.download_progress < 1:
            return "downloading", peer.download_progress
        return "training", None
