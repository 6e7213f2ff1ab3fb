"""The coordinator's main loop: it carries out the state machine's decisions.

`_commit` is one round from the coordinator's side: fold, plan, send, write, go.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from torch import Tensor

from localsgd_common.errors import RunFailedError, SettingsError, StorageError
from localsgd_common.model.layout import allocate
from localsgd_common.settings import Settings, parse_settings
from localsgd_common.status import Evaluation, Metrics, RoundRecord
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import CustomParts, Learner, framings_for
from localsgd_server.run.answers import Request
from localsgd_server.run.evaluation import Scoreboard
from localsgd_server.run.round import Ask, Begin, Close, Fail, Rounds
from localsgd_server.run.sessions import Desk
from localsgd_server.storage import models
from localsgd_server.storage.checkpoints import Checkpoints
from localsgd_server.storage.folder import Ending, RunFolder
from localsgd_server.storage.recorder import Journal
from localsgd_server.transport.connection import Peer
from localsgd_server.transport.download import Offer, new_version

TICK_SECONDS = 0.1
# Below this much work, handing it to a thread costs more than the event loop would lose.
THREAD_ABOVE_BYTES = 8 << 20
INITIAL_TICKET = 1

AfterRound = Callable[["Coordinator", RoundRecord], Awaitable[None]]


class Coordinator:
    def __init__(
        self, folder: RunFolder, parts: CustomParts, after_round: AfterRound | None = None
    ) -> None:
        self.folder = folder
        self.journal = Journal(folder.history)
        self.checkpoints = Checkpoints(folder.directory)
        self.rounds = Rounds(folder.settings)
        self.scoreboard = Scoreboard(folder.settings)
        self._wake = asyncio.Event()
        self.desk = Desk(self.rounds, self.journal, folder.directory, self._wake.set)
        self.learner: Learner | None = None
        self.committed = 0
        self.record: RoundRecord | None = None
        self.logged: Metrics = {}
        """The latest value of everything that clients have logged."""
        self.decision: str | None = None
        self.round_seconds: float | None = None
        """A moving average."""
        self.paused = False
        self.stop_reason: str | None = None
        self._suspended = False
        self._parts = parts
        self._after_round = after_round
        self._offer: Offer | None = None
        self._round_began = 0.0

    @property
    def settings(self) -> Settings:
        return self.folder.settings

    # What an operator can do

    def set_paused(self, paused: bool) -> None:
        """While paused, the open round collects its updates but does not close."""
        self._require_training()
        if paused != self.paused:
            self.journal.note("control", None, "paused" if paused else "resumed")
        self.paused = paused
        self._wake.set()

    def stop(self, reason: str) -> None:
        """End the run with the last committed model."""
        self._require_training()
        self.stop_reason, self.paused = reason, False
        self._wake.set()

    def suspend(self) -> None:
        """Make `run` return, and leave the run to be resumed."""
        self._suspended = True
        self._wake.set()

    def change(self, changes: dict[str, Any]) -> None:
        """Change settings for the rounds that have not opened yet."""
        self._require_training()
        if "local_steps" in changes and self.settings.round_seconds:
            raise SettingsError("`local_steps` has no effect while `round_seconds` sets H")
        settings = parse_settings(self.settings.model_dump() | changes)
        if settings.rounds < self.rounds.round:
            raise SettingsError(f"round {self.rounds.round} is under way; `rounds` cannot be less")
        self.folder.remember(settings)
        self.rounds.settings = settings
        if self.learner:
            self.learner.settings = settings
        described = ", ".join(f"{key} = {value}" for key, value in changes.items())
        self.journal.note("control", None, f"set {described}")

    def _require_training(self) -> None:
        if self.desk.ending or self.rounds.final:
            raise SettingsError("training has ended; restart with more `rounds` to extend it")

    # The loop

    def load(self) -> None:
        """Pick up from the folder's last whole checkpoint, if it has one."""
        history, latest = self.folder.history, self.checkpoints.latest()
        layout, recorded = models.stored_layout(history), history.last_round()
        if latest is None or layout is None:
            if latest:
                raise StorageError(
                    f"{self.folder.directory} has checkpoints, but its history is gone; restore "
                    "history.db, or use a new folder"
                )
            if recorded:
                raise StorageError(f"every checkpoint in {self.checkpoints.folder} is damaged")
            return
        self.committed, state = latest
        if layout.frozen_bytes:
            self.checkpoints.frozen()  # If it is damaged, say so now and not after the last round.
        if recorded > self.committed:
            problem = f"the checkpoint of round {recorded} is damaged; using round {self.committed}"
            self.journal.note("storage", None, problem)
            history.forget_after(self.committed)
        if state["record"]:
            self.record = RoundRecord.model_validate_json(state["record"])
            self.logged = dict(self.record.metrics)
            history.add_round(self.record)
        has_best = (self.folder.directory / models.BEST_MODEL).exists()
        for evaluation in history.evaluations():
            # Under a `metric` that has been corrected since, no model was kept for these.
            if has_best or not self.scoreboard.is_best(evaluation):
                self.scoreboard.add(evaluation)
        self.desk.framings, self.desk.layout_is_fixed = framings_for(layout, self.settings), True
        self.learner = Learner(self.settings, self.desk.framings, state["published"], self._parts)
        self.learner.restore(state)
        self._offer = Offer(self.learner.model, state["version"])
        self._offer.release()

        ending = self.folder.ending
        extended = ending and self.settings.rounds not in (ending.rounds, self.committed)
        if ending and (extended or ending.round != self.committed):
            self.folder.ending = None
            return  # Its clients have gone, so it waits for `clients` as a new run does.
        self.stop_reason = ending.reason if ending else None
        if not (ending and ending.delivered):
            clients = self.record.clients if self.record else []
            times = {client.name: client.compute_seconds for client in clients}
            self.rounds.expect(state["roster"], time.monotonic(), times)
        self._open_round()

    def announce(self) -> None:
        if self.learner:
            self.journal.note("resumed", None, f"resumed after round {self.committed}")
        else:
            self.journal.note("started", None, f"started a run in {self.folder.directory}")

    async def run(self) -> None:
        """Return when the run has finished or is suspended; raise if it fails."""
        ticker = asyncio.create_task(self._tick())
        try:
            while self.desk.ending is None and not self._suspended:
                self._wake.clear()
                if not await self._step():
                    await self._wake.wait()
        except Exception as error:
            reason = str(error) or type(error).__name__
            self.journal.note("failed", None, reason)
            self.desk.finish(pb.End.FAILED, reason)
            raise
        finally:
            ticker.cancel()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            if self.journal.problem or (self._offer and not self._offer.durable):
                self.rounds.restart_clocks(now)
            if self._round_began and (self.journal.problem or self.paused or self.rounds.stalled):
                self._round_began += TICK_SECONDS  # This is no part of what a round costs.
            for name, fault in self.rounds.expire(now):
                what = "lost its connection" if fault == "lost" else "missed the deadline"
                self.journal.note(fault, name, f"{what}; round {self.rounds.round} will not wait")
            self._wake.set()

    async def _step(self) -> bool:
        """Carry out one decision. Return False if there is none."""
        if self.stop_reason and self.learner and self.folder.ending is None:
            await self._record_ending(delivered=False)
        if self.stop_reason and not self.rounds.final:
            if self.learner:
                self._open_round()
            else:
                self.desk.request = None
                self.desk.finish(pb.End.FINISHED, f"{self.stop_reason} before round 1")
            return True
        rejected = set(self.rounds.rejected)
        match None if self.paused else self.rounds.decide(time.monotonic()):
            case Begin():
                await self._begin()
            case Ask(names):
                if self.learner and rejected.intersection(names):
                    self.learner.retreat()
                self.desk.dispatch(names)
            case Fail(reason):
                raise RunFailedError(reason)
            case Close() if self.rounds.final:
                await self._finish()
            case Close() as close if self.rounds.round == 0:
                await self._adopt(self.desk.intake.updates(close.counted)[0].payload.read)
            case Close() as close:
                await self._evaluate_clients()
                if not self.stop_reason:
                    await self._commit(close)
            case None:
                return False
        return True

    # The start

    async def _begin(self) -> None:
        framings = self.desk.framings
        assert framings is not None
        self.desk.layout_is_fixed = True
        if self.learner:
            self._open_round()
        elif self.desk.initial is not None and not framings.layout.frozen_bytes:
            self.rounds.phase = "closed"
            await self._adopt(None)
        else:
            start = pb.Start(
                plan=pb.Plan(task=pb.Plan.SEND_WEIGHTS, rounds=self.settings.rounds),
                ticket=INITIAL_TICKET,
            )
            frame = pb.ServerMessage(start=start, go=True).SerializeToString()
            self.rounds.open(0, time.monotonic())
            self.desk.open(Request(INITIAL_TICKET, framings.initial, lambda p: p.send([frame])))

    async def _adopt(self, read: Callable[[slice, torch.dtype], Tensor] | None) -> None:
        """Make the global model from the `init` file, and from what the first client sent."""
        framings = self.desk.framings
        assert framings is not None
        layout, published = framings.layout, allocate(framings.snapshot.nbytes)

        def copy_in() -> None:
            if self.desk.initial is not None:
                published[: layout.nbytes] = self.desk.initial
            elif read:
                for piece in framings.change().pieces:
                    published[piece.raw] = read(piece.raw, torch.uint8)
            if read and layout.frozen_bytes:
                span = slice(layout.nbytes, framings.initial.nbytes)
                self.checkpoints.save_frozen(read(span, torch.uint8))

        await self.journal.persist("the initial weights", copy_in, in_thread=True)
        await self.journal.persist(
            "the layout", lambda: models.store_layout(self.folder.history, layout)
        )
        self.desk.initial = None
        # The first optimizer that a process makes takes seconds of imports.
        self.learner = await asyncio.to_thread(
            Learner, self.settings, framings, published, self._parts
        )
        peers = [self.desk.peer(name) for name in self.rounds.roster()]
        self.learner.begin({p.name: p.examples for p in peers}, [p.plain_rate for p in peers])
        await self._publish(Offer(self.learner.model, new_version()), None)

    # Each round

    async def _commit(self, close: Close) -> None:
        learner, previous = self.learner, self._offer
        assert learner is not None and previous is not None
        previous.withdrawn = True
        updates, roster = self.desk.intake.updates(close.counted), self.rounds.roster()
        with_controls = tuple(learner.plan.sections)
        # From close to close, so that a round's time includes a fold and a write.
        began, self._round_began = self._round_began, time.monotonic()
        seconds = max(0.0, self._round_began - began)

        def learn() -> RoundRecord:
            return learner.learn(updates, close, roster, seconds)

        heavy = len(updates) * len(learner.model.published) > THREAD_ABOVE_BYTES
        record = await asyncio.to_thread(learn) if heavy else learn()
        offer = Offer(learner.model, new_version(), previous.version, with_controls)
        await self._publish(offer, record)
        self.logged |= record.metrics
        if record.decision:
            self.decision = record.decision
            self.journal.note("decision", None, record.decision)
        if self._after_round:
            await self._after_round(self, record)

    async def _publish(self, offer: Offer, record: RoundRecord | None) -> None:
        """Send the new model while it is being written. Nobody trains from it until it is."""
        assert self.learner is not None
        round, text = (record.round, record.model_dump_json()) if record else (0, None)
        state = self.learner.state()
        state.update(version=offer.version, roster=self.rounds.roster(), record=text)
        self._offer = offer
        heavy = len(offer.model.published) > THREAD_ABOVE_BYTES // 8
        if heavy:
            self._open_round()
        await self.journal.persist(
            f"round {round}", lambda: self.checkpoints.save(round, state), in_thread=heavy
        )
        offer.release()
        self.committed, self.record = round, record
        if not heavy:
            self._open_round()  # A small model and its go fit in one message.
        if record:
            average = self.round_seconds or record.seconds
            self.round_seconds = average + 0.1 * (record.seconds - average)
            await asyncio.sleep(0)  # The clients start before the history is written.
            await self.journal.persist("the history", lambda: self.folder.history.add_round(record))

    def _open_round(self) -> None:
        learner, offer = self.learner, self._offer
        assert learner is not None and offer is not None
        final = bool(self.stop_reason) or learner.plan.round > self.settings.rounds
        self.paused &= not final  # Once training has ended, nobody could resume it.
        ticket = offer.version * 2 + final
        framing = learner.model.framings.change(learner.plan.sections)

        def send(peer: Peer) -> None:
            start = learner.start_for(peer.name)
            start.ticket = ticket
            start.plan.task = pb.Plan.FINISH if final else pb.Plan.TRAIN
            start.plan.evaluate |= final
            offer.send(peer, start)

        self._round_began = self._round_began or time.monotonic()
        self.rounds.open(learner.plan.round, time.monotonic(), final=final)
        self.desk.open(Request(ticket, None if final else framing, send, learner.model.published))

    # Evaluation and the end

    def weights(self) -> dict[str, Tensor]:
        """Return the global model by name. The next fold changes these tensors in place."""
        assert self.learner is not None
        model = self.learner.model
        return models.state_dict(model.layout, model.published, self.checkpoints)

    async def score(self, evaluation: Evaluation) -> None:
        """Record an evaluation of the committed model, keep the model if it is best, maybe stop."""
        if self.scoreboard.is_best(evaluation):
            await self._write_model(models.BEST_MODEL)
        history = self.folder.history
        await self.journal.persist("the history", lambda: history.add_evaluation(evaluation))
        reason = self.scoreboard.add(evaluation)
        if not self.rounds.final:
            self.stop_reason = self.stop_reason or reason

    async def _evaluate_clients(self) -> None:
        reports = dict(sorted(self.desk.intake.reports.items()))
        examples = {name: self.desk.peer(name).examples for name in reports}
        if evaluation := self.scoreboard.from_clients(self.committed, reports, examples):
            await self.score(evaluation)
        assert self.learner is not None
        due = self.learner.plan.evaluate or self.rounds.final
        if due and (problem := self.scoreboard.unmet()):
            if self.rounds.final:
                self.journal.note("control", None, problem)
            # A callback, or a client that is not in this round, may still report the metric.
            elif reports.keys() >= set(self.rounds.roster()) and not self._after_round:
                raise SettingsError(problem)

    async def _write_model(self, name: str) -> None:
        path, card = self.folder.directory / name, self.folder.history.document("model_card")
        await self.journal.persist(
            name,
            lambda: models.write_model(path, self.weights(), self.committed, card),
            in_thread=True,
        )

    async def _record_ending(self, *, delivered: bool) -> Ending:
        reason = self.stop_reason or f"trained for {self.committed} rounds"
        rounds = self.settings.rounds
        ending = Ending(reason=reason, round=self.committed, rounds=rounds, delivered=delivered)
        await self.journal.persist("the history", lambda: setattr(self.folder, "ending", ending))
        return ending

    async def _finish(self) -> None:
        await self._evaluate_clients()
        await self._write_model(models.FINAL_MODEL)
        ending = await self._record_ending(delivered=True)
        self.journal.note("finished", None, f"finished: {ending.reason}")
        self.desk.finish(pb.End.FINISHED, ending.reason)
