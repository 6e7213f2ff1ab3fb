"""The coordinator's main loop: it carries out the state machine's decisions.

`_commit` is one round from the coordinator's side: learn, send, write, go.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from localsgd_common.errors import RunFailedError, SettingsError
from localsgd_common.settings import Settings
from localsgd_common.status import Evaluation, RoundRecord
from localsgd_common.text import some
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.health import BlownUpError
from localsgd_server.learning.learner import CustomParts, Learner
from localsgd_server.learning.updates import Turnout, Update
from localsgd_server.run import requests, starting
from localsgd_server.run.phases import TASKS, Advance, Ask, Close, Fail, Open, Phase, Screen, Sum
from localsgd_server.run.results import Results
from localsgd_server.run.round import RoundMachine
from localsgd_server.run.sessions import Sessions
from localsgd_server.run.summing import Summing
from localsgd_server.storage import models
from localsgd_server.storage.folder import Ending, Pause, RunFolder
from localsgd_server.storage.recorder import Recorder
from localsgd_server.transport.download import Publication, new_version
from localsgd_server.transport.upload import BadUpdateError

TICK_SECONDS = 0.1
# After a restart every site has to notice and dial again, which takes longer than one reconnect.
RESUME_GRACE_SECONDS = 15.0
# Below this much work, handing it to a thread costs more than the event loop would lose.
THREAD_ABOVE_BYTES = 8 << 20

AfterRound = Callable[["Coordinator", RoundRecord], Awaitable[bool]]
"""Called with each committed round. Unless it returns True, a resumed run calls it again."""


class Coordinator:
    """One run. Its phase is in `machine`, and what must outlive the process in `folder`."""

    def __init__(
        self,
        folder: RunFolder,
        parts: CustomParts,
        after_round: AfterRound | None = None,
        study: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = folder
        self.recorder = Recorder(folder.history)
        self.machine = RoundMachine(folder.settings)
        self._wake = asyncio.Event()
        self.sessions = Sessions(folder, self.machine, self.recorder, self._wake.set, study)
        self.summing = Summing(folder, self.machine, self.sessions, self.recorder)
        self.learner: Learner | None = None
        self.committed = 0
        """The last round that is on disk."""
        self._parts = parts
        self._after_round = after_round
        self._publication: Publication | None = None
        self._evaluated = -1
        """The last round whose model the sites have been asked to evaluate."""
        self._round_began = 0.0
        self._suspended = False
        went_back = self._load()
        if self.learner and not folder.progress.gather:
            if not folder.progress.delivered:
                until = time.monotonic() + max(self.settings.grace, RESUME_GRACE_SECONDS)
                self.machine.roster.expect_back(until, self.results.figures.compute_seconds())
            self.machine.ready()
            self._open(Phase.EVALUATION if went_back and self.pause else None)

    @property
    def settings(self) -> Settings:
        return self.folder.settings

    @property
    def pause(self) -> Pause | None:
        """Why the run is paused, if it is. Once training has ended, nothing holds it up."""
        return None if self.training_is_over else self.folder.progress.pause

    @property
    def training_is_over(self) -> bool:
        done = self.learner is not None and self.learner.memory.round >= self.settings.rounds
        return done or bool(self.folder.progress.ending or self.machine.ending)

    @property
    def _version(self) -> int:
        assert self._publication is not None
        return self._publication.version

    def model(self) -> models.ModelBytes:
        """Return the global model. The next round changes its bytes in place."""
        assert self.learner is not None
        model = self.learner.model
        return models.ModelBytes(model.layout, model.published, self.folder.checkpoints)

    # What an operator can do

    def set_paused(self, paused: bool) -> None:
        """While paused, the open round collects its updates but does not close."""
        self._require_training()
        if paused != bool(self.pause):
            self.folder.record(pause=Pause(reason="paused by the operator") if paused else None)
            self.recorder.note("control", None, "paused" if paused else "resumed")
            self._wake.set()

    def stop(self, reason: str) -> None:
        """End the run with the last committed model."""
        self._require_training()
        if self.pause and self.pause.blew_up:
            reason += f", with the model of round {self.committed}, since a later one blew up"
        self.folder.record(ending=self._ending(reason))
        self._wake.set()

    def suspend(self) -> None:
        """Make `run` return, and leave the run to be resumed."""
        self._suspended = True
        self._wake.set()

    def change(self, changes: dict[str, Any]) -> None:
        """Change settings for the rounds that have not opened yet."""
        self._require_training()
        self.folder.change(changes, under_way=self.machine.round)
        described = ", ".join(f"{key} = {value}" for key, value in changes.items())
        self.recorder.note("control", None, f"set {described}")

    def _require_training(self) -> None:
        if self.training_is_over:
            raise SettingsError("training has ended; restart with more `rounds` to extend it")

    # The loop

    async def run(self) -> None:
        """Return when the run has finished or is suspended; raise if it fails."""
        try:
            await self._catch_up()
            while self.machine.ending is None and not self._suspended:
                self._wake.clear()
                try:
                    acted = await self._step()
                except BlownUpError as error:
                    if not self.settings.guard:
                        raise
                    await self._go_back(str(error))
                else:
                    if not acted:
                        await self._wake.wait()
        except Exception as error:
            reason = str(error) or type(error).__name__
            self.recorder.note("failed", None, reason)
            if self.machine.ending is None:
                self.sessions.end(pb.End(cause=pb.End.FAILED, reason=reason))
            raise

    async def keep_time(self) -> None:
        """Let graces and deadlines run out. This must run beside `run`."""
        machine = self.machine
        while machine.ending is None:
            await asyncio.sleep(TICK_SECONDS)
            now, stuck = time.monotonic(), self.recorder.problem
            if stuck or (self._publication and not self._publication.durable):
                machine.restart_clocks(now)
            if self._round_began and (stuck or self.pause or machine.stalled):
                self._round_began += TICK_SECONDS  # This is no part of what a round costs.
            for name, fault in machine.expire(now):
                what = "lost its connection" if fault == "lost" else "missed the deadline"
                waits = "must" if name in self.settings.required else "will not"
                self.recorder.note(fault, name, f"{what}; round {machine.round} {waits} wait")
            self._wake.set()

    async def _step(self) -> bool:
        """Carry out one decision. Return False if there is none."""
        machine, ending = self.machine, self.folder.progress.ending
        if ending and self.learner is None:
            self.sessions.end(pb.End(reason=f"{ending.reason} before round 1"))
            return True
        if ending and machine.task in (Phase.GATHERING, Phase.TRAINING, Phase.EVALUATION):
            machine.ready()
        match None if self.pause else machine.decide(time.monotonic()):
            case Open() if self.learner:
                if self.folder.progress.gather:
                    await self._record(gather=False)
                self._open()
            case Open() if self.sessions.needs_first_upload:
                names = machine.open(Phase.FIRST_UPLOAD, 1, time.monotonic())
                self.sessions.open(requests.for_weights(self.sessions, self.settings), names)
            case Open():
                await self._begin(None)
            case Ask(names, diverged):
                if self.learner and diverged:
                    self.learner.retreat()
                self.sessions.dispatch(names)
            case Screen(names):
                self._screen(names)
            case Sum(names):
                totals = self.results.totals(self.committed, self._version)
                self.summing.begin(names, self.results.is_summed(self.committed), totals.by_name)
            case Advance(names):
                await self.summing.advance(names)
            case Close(phase, turnout):
                await self._close(phase, turnout)
            case Fail(reason, blame_model):
                raise (BlownUpError if blame_model and self.committed else RunFailedError)(reason)
            # Before round 1 there is no model to keep, and the site may have had the wrong ledger.
            case None if self.committed and (spent := machine.out_of_budget):
                reason = f"stopped after round {self.committed}, as {some(spent)} had no privacy"
                await self._record(ending=self._ending(f"{reason} budget left"))
            case None:
                return False
        return True

    def _open(self, phase: Phase | None = None) -> None:
        """Plan the next round, and open the request of `phase`, or else the one that is due."""
        learner, machine, settings = self.learner, self.machine, self.settings
        assert learner is not None and self._publication is not None
        plan, only = learner.plan_round(settings), None
        evaluators, evaluate = machine.roster.attendance.evaluators, plan.evaluate
        if self.training_is_over:
            phase = Phase.FINAL_EVALUATION
        elif phase is None and settings.clients_per_round and evaluate and evaluators:
            # A sample's scores could not be compared with the next sample's, so all are asked.
            evaluate = False
            if self._evaluated < learner.memory.round:
                phase, only = Phase.EVALUATION, evaluators
        phase = phase or Phase.TRAINING
        learner.assign(TASKS[phase], evaluate or phase is not Phase.TRAINING)
        if phase is Phase.FINAL_EVALUATION:
            plan.question = self.results.question(learner.memory.round, self._version)
        if plan.question:
            learner.assign(pb.Plan.EVALUATE, False)
        self._round_began = self._round_began or time.monotonic()
        names = machine.open(phase, plan.round, time.monotonic(), only)
        best_round = self.results.scoreboard.best_round
        secure = settings.secure_aggregation
        is_scored = self.results.is_summed(self.committed)
        is_sealed = secure and self.summing.open(learner, self._version, is_scored)
        request = requests.for_phase(machine, learner, self._publication, best_round, secure)
        self.sessions.open(request, [] if is_sealed else names)
        if is_sealed:
            self.summing.ask()

    def _updates(self, names: list[str]) -> list[Update]:
        if self.summing.summed:
            return self.summing.updates()
        return [self.sessions.answers.update_of(self.sessions.connections[name]) for name in names]

    def _reports(self) -> dict[str, pb.Report]:
        if self.settings.secure_aggregation:
            return self.summing.reports()
        return dict(sorted(self.sessions.answers.reports.items()))

    def _screen(self, names: list[str]) -> None:
        assert self.learner is not None
        answers = self.sessions.answers
        for name, reason in self.learner.screen(self._updates(names)).items():
            fault = BadUpdateError(reason, diverged=True)
            answers.reject(self.sessions.connections[name], answers.reports[name], fault)

    async def _close(self, phase: Phase, turnout: Turnout) -> None:
        if phase is Phase.FIRST_UPLOAD:
            await self._begin(self._updates(turnout.counted)[0])
            return
        if self.learner and self.learner.plan.question:
            await self.results.take_answers(self._reports(), self.summing.summed)
            self.machine.ready()
            return
        await self._take_evaluations(phase)
        if phase is Phase.FINAL_EVALUATION:
            assert self.learner is not None
            trained, model = self.learner.memory.counted.keys(), self.model()
            end = await self.results.finish(model, self.committed, trained, turnout.counted)
            self.sessions.end(end)
        elif phase is Phase.TRAINING and not self.folder.progress.ending:
            await self._commit(turnout)
        else:
            self.machine.ready()

    # Rounds

    async def _begin(self, first: Update | None) -> None:
        """Make the first global model, from the `init` file and from what one site has sent."""
        self.learner = await starting.begin(
            self.folder, self.recorder, self.sessions, self.machine.roster, self._parts, first
        )
        await self._publish(Publication(self.learner.model, new_version()), None)

    async def _commit(self, turnout: Turnout) -> None:
        learner, previous, roster = self.learner, self._publication, self.machine.roster
        assert learner is not None and previous is not None
        previous.withdraw()
        kept = previous.patches_to_keep(self.sessions.connections.values())
        updates, sections = self._updates(turnout.counted), tuple(learner.plan.sections)
        # From close to close, so that a round's time includes the learning and a write.
        began, self._round_began = self._round_began, time.monotonic()
        seconds = max(0.0, self._round_began - began)
        learn = partial(
            learner.learn, updates, turnout, roster.expected(), seconds, self.summing.summed
        )
        heavy = len(updates) * len(learner.model.published) > THREAD_ABOVE_BYTES
        record = await asyncio.to_thread(learn) if heavy else learn()
        roster.take_attendance(record.round, turnout, bool(self.settings.clients_per_round))
        record.sites = len(roster.sites)
        publication = Publication(learner.model, new_version(), previous.version, sections, kept)
        await self._publish(publication, record)
        await asyncio.sleep(0)  # The sites start before the history is written.
        await self.recorder.persist("the history", lambda: self.folder.history.add_round(record))
        if record.decision:
            self.recorder.note("decision", None, f"after round {record.round}, {record.decision}")
        await self._call_back(record)

    async def _publish(self, publication: Publication, record: RoundRecord | None) -> None:
        """Send the new model while it is being written. Nobody trains from it until it is."""
        assert self.learner is not None
        memory, attendance = self.learner.memory, self.machine.roster.state()
        round, crowned = memory.round, self.results.scoreboard.crowned
        pinned = (memory.health.sound_round, attendance.fullest_round, *crowned)
        state = self.learner.state() | {"version": publication.version, "record": record}
        heavy = len(publication.model.published) > THREAD_ABOVE_BYTES // 8
        # Sites join while a thread writes.
        state["attendance"] = attendance.model_copy(deep=True) if heavy else attendance
        self._publication = publication
        if self.machine.phase is Phase.CLOSED:
            self.machine.ready()
        if heavy:
            self._open()
        save = partial(
            self.folder.checkpoints.save, round, state, pinned, self.settings.keep_rounds
        )
        await self.recorder.persist(f"round {round}", save, in_thread=heavy)
        publication.release()
        self.committed = round
        if record:
            self.results.figures.add_round(record)
        if not heavy:
            self._open()  # A small model and its go fit in one message.

    async def _call_back(self, record: RoundRecord) -> None:
        if self._after_round and await self._after_round(self, record):
            await self._record(called_back=record.round, flush=False)

    # Evaluation

    async def score(self, evaluation: Evaluation) -> None:
        """Record an evaluation of the committed model, keep the model if it is best, maybe stop."""
        results, absent = self.results, self.machine.roster.attendance.absent
        if await results.enter(evaluation):
            await results.write_model(models.BEST_MODEL, self.model(), self.committed, absent)
            results.scoreboard.crown(evaluation)
        if (reason := results.scoreboard.count(evaluation)) and not self.training_is_over:
            await self._record(ending=self._ending(reason))

    async def _take_evaluations(self, phase: Phase) -> None:
        assert self.learner is not None
        board, roster = self.results.scoreboard, self.machine.roster
        reports, summed = self._reports(), self.summing.summed
        pooled = await self.results.take_sums(self.committed, self._version, reports, summed)
        if evaluation := board.from_sites(self.committed, reports, roster):
            evaluation.metrics |= pooled
            self.learner.check_evaluations(reports.values())
            await self.score(evaluation)
        self._evaluated = self.committed
        if self.learner.plan.evaluate and (problem := board.unmet()):
            if phase is Phase.FINAL_EVALUATION:
                self.recorder.note("control", None, problem)
            # A callback, or a site that is not in this round, may still report the metric.
            elif reports.keys() >= set(roster.expected()) and not self._after_round:
                raise SettingsError(problem)

    def _ending(self, reason: str) -> Ending:
        return Ending(reason=reason, round=self.committed, rounds=self.settings.rounds)

    async def _record(self, **changes: Any) -> None:
        await self.recorder.persist("the history", partial(self.folder.record, **changes))

    # Going back, and resuming

    async def _go_back(self, sign: str) -> None:
        """Return to the last sound round, pause, and hand the sites that round's model."""
        assert self.learner is not None and self._publication is not None
        self._publication.withdraw()
        sound_round = self.learner.memory.health.sound_round
        kept = self.folder.checkpoints.rounds()
        round = max((each for each in kept if each <= sound_round), default=kept[0])
        reason = (
            f"the model blew up after round {self.committed} ({sign}), so the run has gone back "
            f"to round {round}; lower a learning rate or H, or mend the data, and resume"
        )
        go_back = partial(self.folder.roll_back, round, Pause(reason=reason, blew_up=True))
        await self.recorder.persist("the rollback", go_back)
        self.recorder.note("rollback", None, reason)
        self.learner = self._publication = None  # Frees their memory first.
        self._load()
        await self.results.recover_best()
        self.machine.ready()
        self._open(Phase.EVALUATION)

    def _load(self) -> bool:
        """Pick up from the folder's last whole checkpoint. Return whether a rollback led to it."""
        stored = starting.resume(
            self.folder, self.recorder, self.sessions, self.machine.roster, self._parts
        )
        self.results = Results(self.folder, self.recorder, self.machine.roster)
        if stored is None:
            return False
        self.learner, self.committed = stored.learner, stored.learner.memory.round
        self._publication = Publication(self.learner.model, stored.version)
        self._publication.release()
        self.results.figures.resume(stored.record, stored.status)
        latest = self.results.scoreboard.latest
        self._evaluated = latest.round if latest and latest.clients else -1
        return stored.went_back

    async def _catch_up(self) -> None:
        """Do what the last process had not yet done with the committed round."""
        latest, record = self.results.scoreboard.latest, self.results.figures.record
        if self.folder.progress.delivered:
            return
        await self.results.recover_best()
        if latest and latest.round == self.committed and self.learner:
            await self.score(latest)
        if record and self.folder.progress.called_back < record.round:
            await self._call_back(record)
