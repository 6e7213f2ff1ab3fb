"""Carries out the secure sum of a request's answers, over the sites' streams and the run folder.

The masked sum and its survivors are on disk before any site is asked to sign them. A coordinator
that restarts before that write begins a fresh attempt, and nothing of the old one can ever be
unmasked. One that restarts after it finishes the same attempt, from the sites' stored shares.

Once a model has a sealed sum, its scores go into no other: two sums could differ by one site's, and
a site keeps only its last shares, which the first sum may still need.

The sum of the answers to a report's question is not stored, since a restart asks a new question. It
is given up if any of the sites that were asked drops out.
"""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from pydantic import BaseModel, ConfigDict

from localsgd_common.model.layout import allocate
from localsgd_common.nocode.sums import ANSWER, FINAL_NAMES, NAMES, Question
from localsgd_common.text import some
from localsgd_protos import secure_pb2 as spb
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import Learner
from localsgd_server.learning.summed import Sealed, Summed, stand_ins, with_means
from localsgd_server.learning.updates import Update
from localsgd_server.run.answers import Request
from localsgd_server.run.phases import Phase
from localsgd_server.run.poll import Poll
from localsgd_server.run.round import RoundMachine
from localsgd_server.run.sessions import Sessions
from localsgd_server.run.summation import AbandonedError, Step, Summation, Unmasking
from localsgd_server.storage.folder import RunFolder
from localsgd_server.storage.recorder import Recorder
from localsgd_server.transport.connection import Connection
from localsgd_server.transport.upload import BadUpdateError

# Below this, handing the sum to a thread costs more than the event loop would lose.
THREAD_ABOVE_BYTES = 1 << 20


class Pending(BaseModel):
    """A sealed sum, with what else its round needs if the coordinator restarts."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    sealed: Sealed
    version: int
    """Of the global model that the round began with."""
    plan: bytes
    reports: dict[str, bytes]
    asked: set[str]
    rejected: dict[str, str]
    diverged: set[str]


class Summing:
    """Call `begin` when the machine says `Sum`, and `advance` when it says `Advance`."""

    def __init__(
        self, folder: RunFolder, machine: RoundMachine, sessions: Sessions, recorder: Recorder
    ) -> None:
        self.summed: Summed | None = None
        """The open request's sum, once it has been unmasked."""
        self._folder, self._machine = folder, machine
        self._sessions, self._recorder = sessions, recorder
        self._attempt: Summation | Unmasking | None = None
        self._reports: dict[str, pb.Report] = {}
        self._transfers: dict[str, tuple[int, float]] = {}
        """The bytes and seconds of each masked upload."""
        self._total, self._version = allocate(0), 0
        self._stored = folder.checkpoints.pending_sum()
        self._sealed_version = 0
        """That of the model for which a sum was last sealed."""
        self._said: set[str] = set()
        self._withheld: set[str] = set()
        self._questioned: set[str] = set()

    def open(self, learner: Learner, version: int, is_scored: bool) -> bool:
        """A request has opened. If its sum was sealed before a restart, take that up and say so.

        The model `is_scored` if the history holds a sum of the sites' evaluations of it.
        """
        self._learner, self._version, self.summed = learner, version, None
        self._reports, self._transfers, self._said = {}, {}, set()
        question = learner.plan.question
        self._questioned = set(Question.from_json(question).keys if question else ())
        if self._stored is None or question:
            return False
        pending = Pending.model_validate_json(self._stored["pending"])
        plan, opened = pb.Plan.FromString(pending.plan), learner.plan
        self._sealed_version, is_done = pending.version, is_scored and plan.task != plan.TRAIN
        if is_done or (pending.version, plan.rollbacks) != (version, opened.rollbacks):
            self._stored = None
        if self._stored is None or plan.task != opened.task:
            return False
        self._total, self._stored = self._stored["total"], None
        opened.CopyFrom(plan)  # Settings that have changed since hold from the next round.
        self._reports = {n: pb.Report.FromString(each) for n, each in pending.reports.items()}
        answered = set(self._reports)
        self._machine.recall(
            Poll(pending.asked, set(), answered, pending.rejected, pending.diverged)
        )
        self._attempt = Unmasking(pending.sealed, waits=plan.task == plan.TRAIN)
        return True

    def begin(self, names: list[str], is_scored: bool, known: Collection[str]) -> None:
        """Begin an attempt among these sites. The totals of some `sums` may be `known` already."""
        reports = self._reports = {name: self._sessions.answers.reports[name] for name in names}
        for report in reports.values() if is_scored else ():
            report.ClearField("evaluation")
        has_scores = any(metric.hidden for each in reports.values() for metric in each.evaluation)
        is_fresh = self._version != self._sealed_version
        evaluate, due = has_scores and is_fresh, NAMES if is_fresh else FINAL_NAMES
        wanted = (ANSWER,) if self._questioned else due
        sums = [n for n in wanted if n not in known and any(n in r.sums for r in reports.values())]
        self._attempt_among = partial(
            Summation, self._learner, self._folder.settings, evaluate=evaluate, sums=sums
        )
        if self._machine.phase is Phase.TRAINING or evaluate or sums:
            self._attempt = self._attempt_among(reports)
            self.ask()
        else:
            self._machine.end_sum(names)

    def ask(self) -> None:
        """Send the attempt's step."""
        assert self._attempt is not None
        attempt, step, framing = self._attempt, self._attempt.step, None
        if isinstance(attempt, Summation) and step.phase is Phase.MASKED_UPLOAD:
            framing = attempt.fixed_point.framing if attempt.fixed_point else None
        self._machine.open_step(step.phase, step.names, step.needs, time.monotonic())
        framings, send = self._learner.model.framings, partial(self._send, step)
        request = Request(
            step.ticket, send, framings, framing, take_reply=partial(self._take, step)
        )
        self._sessions.open(request, step.names)

    async def advance(self, answered: list[str]) -> None:
        """The open step has all the replies that it will get."""
        attempt = self._attempt
        assert attempt is not None
        if isinstance(attempt, Summation) and not self._questioned.issubset(answered):
            return self._abandon({})
        try:
            if isinstance(attempt, Summation) and attempt.step.phase is Phase.MASKED_UPLOAD:
                await self._seal(attempt, answered)
            elif isinstance(attempt, Unmasking) and attempt.step.phase is Phase.UNMASKING:
                self.summed = attempt.finish(answered, self._learner, self._total)
                return self._machine.end_sum(attempt.sealed.survivors)
            else:
                attempt.advance(answered)
        except AbandonedError as error:
            return self._abandon(error.left_out)
        return self.ask()

    def reports(self) -> dict[str, pb.Report]:
        """Return the closed request's reports, with the sum's means for their hidden values."""
        if self.summed:
            return self.summed.fill(self._reports)
        return {name: with_means(report, {}) for name, report in sorted(self._reports.items())}

    def updates(self) -> list[Update]:
        """Return what the learner may know of each survivor's update."""
        assert isinstance(self._attempt, Unmasking)
        sealed, updates = self._attempt.sealed, []
        for update in stand_ins(self.reports(), sealed.terms(), sealed.measures):
            update.report.total_bytes, seconds = self._transfers.get(update.name, (0, 0.0))
            down = self._sessions.connection(update.name).request_bytes_down
            updates.append(replace(update, upload_seconds=seconds, bytes_down=down))
        return updates

    def _send(self, step: Step, connection: Connection) -> None:
        message = pb.ServerMessage(sum=step.message(connection.name))
        message.sum.ticket = step.ticket
        if upload := self._sessions.answers.uploads.get(connection.name):
            message.sum.first_chunk = upload.chunks
        connection.tell(message)

    def _take(self, step: Step, name: str, report: pb.Report) -> bool:
        counts = step.take(name, report.sum)
        if not counts and step.needs:
            self._say(name, f"cannot help to unmask the sum: {step.refusals[name].reason}")
        return counts

    async def _seal(self, attempt: Summation, survivors: list[str]) -> None:
        machine, uploads = self._machine, self._sessions.answers.uploads
        size = attempt.fixed_point.framing.nbytes if attempt.fixed_point else 0
        if len(self._total) < size:
            self._total = allocate(size)
        total, heavy = self._total[:size], size > THREAD_ABOVE_BYTES
        payloads = {name: uploads[name].buffer if size else None for name in survivors}
        self._transfers = {n: (size, u.ended - u.started) for n, u in uploads.items()}
        seal = partial(attempt.seal, payloads, total)
        sealed = await asyncio.to_thread(seal) if heavy else seal()
        if self._questioned:
            self._attempt = Unmasking(sealed, waits=False)
            return
        pending = Pending(
            sealed=sealed,
            version=self._version,
            plan=self._learner.plan.SerializeToString(),
            reports={name: each.SerializeToString() for name, each in self._reports.items()},
            asked=machine.request.asked | machine.request.dropped,
            rejected=machine.request.rejected,
            diverged=machine.request.diverged,
        )
        state = {"pending": pending.model_dump_json(), "total": total}
        save = partial(self._folder.checkpoints.save_pending_sum, machine.round, state)
        await self._recorder.persist("the masked sum", save, in_thread=heavy)
        self._attempt, self._sealed_version = Unmasking(sealed, waits=bool(size)), self._version
        withheld = attempt.unsummed_metrics()
        if news := withheld - self._withheld:
            self._withheld |= news
            names = some(f"`{name}`" for name in news)
            reason = "too few sites have a value for a sum to hide each one's"
            self._recorder.note("control", None, f"{names} is left out: {reason}", warn=True)

    def _abandon(self, left_out: Mapping[str, spb.Refusal]) -> None:
        machine, sessions = self._machine, self._sessions
        machine.abandon_sum()
        if machine.phase is not Phase.TRAINING:
            # Scores are not worth waiting for, and their sites have the model in any case.
            rest = sorted(self._reports.keys() - left_out.keys())
            if left_out and len(rest) >= self._folder.settings.least_in_sum:
                self._reports = {name: self._reports[name] for name in rest}
                self._attempt = self._attempt_among(self._reports)
                return self.ask()
            return machine.end_sum(rest)
        objections = {}
        for name, refusal in left_out.items():
            if refusal.kind == refusal.WILD:
                self._learner.note_wild(name)
                fault = BadUpdateError(refusal.reason, diverged=True)
                sessions.answers.reject(sessions.connection(name), self._reports[name], fault)
            elif refusal.kind == refusal.LOST:
                if refusal.reason:  # It is there, so it needs the round again.
                    sessions.connection(name).hand_ticket(0)
                machine.request.drop([name])
            else:
                objections[name] = refusal.reason
                self._say(name, f"is left out of the secure sum: {refusal.reason}")
        return machine.object(objections, time.monotonic())

    def _say(self, name: str, message: str) -> None:
        """A refusal may be repeated every few seconds for days, and is noted once a round."""
        if name + message not in self._said:
            self._said.add(name + message)
            self._recorder.note("rejected", name, message)
