"""What a run makes of its committed models: their scores, the best one and the final one."""

from collections.abc import Collection, Mapping
from functools import partial

from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import CARD_DOCUMENT, ModelCard
from localsgd_common.status import Evaluation
from localsgd_common.text import some
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.summed import Summed
from localsgd_server.run.account import Account, give_account
from localsgd_server.run.evaluation import Scoreboard
from localsgd_server.run.inquiry import Inquiry
from localsgd_server.run.roster import Roster
from localsgd_server.run.totals import add_up, stored_totals, take_in
from localsgd_server.storage import models
from localsgd_server.storage.figures import Figures
from localsgd_server.storage.folder import Ending, RunFolder
from localsgd_server.storage.recorder import Recorder


class Results:
    """The evaluations and model files of the rounds that a folder holds."""

    def __init__(self, folder: RunFolder, recorder: Recorder, roster: Roster) -> None:
        self.figures = Figures()
        self._folder = folder
        self._recorder = recorder
        self._roster = roster
        self._lacking: set[str] = set()
        self._inquiry: Inquiry | None = None
        evaluations = folder.history.evaluations()
        self._replay(evaluations)
        for evaluation in evaluations:
            self.figures.add_evaluation(evaluation)

    def _replay(self, evaluations: list[Evaluation]) -> None:
        folder = self._folder
        self.scoreboard = Scoreboard(folder.settings, folder.progress.extended_after)
        self.scoreboard.replay(evaluations, models.round_of(folder.directory / models.BEST_MODEL))

    async def recover_best(self) -> None:
        """If a rollback has taken the best model, put the best of the kept rounds in its place."""
        if self.scoreboard.best_round is not None:
            return
        folder, among_kept = self._folder, Scoreboard(self._folder.settings)
        evaluations, kept = folder.history.evaluations(), folder.checkpoints.rounds()
        for evaluation in evaluations:
            if among_kept.is_best(evaluation) and evaluation.round in kept:
                among_kept.crown(evaluation)
        if among_kept.best_round is not None:
            await self._copy_round(among_kept.best_round, models.BEST_MODEL)
            self._replay(evaluations)

    async def _copy_round(self, round: int, name: str, newer: Collection[str] = ()) -> None:
        read = partial(models.read_round, self._folder.directory, round, load=False)
        stored = await self._recorder.persist(name, read, in_thread=True)
        provenance = stored.provenance
        await self.write_model(name, stored, provenance.round, {*provenance.absent, *newer})

    async def enter(self, evaluation: Evaluation) -> bool:
        """Record an evaluation. Return whether its model should now be kept as the best."""
        history, board = self._folder.history, self.scoreboard
        await self._recorder.persist("the history", lambda: history.add_evaluation(evaluation))
        self.figures.add_evaluation(evaluation)
        is_best = board.is_best(evaluation)
        if self._lacking != (lacking := board.lacking(evaluation)) and lacking:
            message = f"the evaluation of round {evaluation.round} lacks {some(lacking)}"
            self._recorder.note("control", None, f"{message}, so it cannot be best or stop the run")
        self._lacking = lacking
        return is_best

    def is_summed(self, round: int) -> bool:
        """Whether the history holds a secure sum of the evaluations of this, the latest round."""
        latest = self.scoreboard.latest
        return bool(latest and latest.round == round and latest.summed)

    def totals(self, round: int, version: int) -> sums.Totals:
        """Return what no-code sites have sent so far for the report on this model."""
        return stored_totals(self._folder.history, round, version)

    async def take_sums(
        self, round: int, version: int, reports: Mapping[str, pb.Report], summed: Summed | None
    ) -> dict[str, float]:
        """Add these reports' sums to the stored `totals`. Return the pooled scores."""
        if not any(report.sums for report in reports.values()):
            return {}
        totals = self.totals(round, version)
        take_in(totals, summed.vectors if summed else add_up(reports))
        await self._store(totals)
        return totals.pooled_metrics()

    def question(self, round: int, version: int) -> str:
        """Return what no-code sites must still be asked about this final model, if anything."""
        card = self._folder.history.document(CARD_DOCUMENT)
        if card and not self._inquiry and not self._folder.progress.delivered:
            self._inquiry = Inquiry(
                ModelCard.model_validate_json(card), self.totals(round, version)
            )
        return self._inquiry.question if self._inquiry else ""

    async def take_answers(self, reports: Mapping[str, pb.Report], summed: Summed | None) -> None:
        assert self._inquiry is not None
        self._inquiry.take(reports, summed)
        await self._store(self._inquiry.totals)

    async def _store(self, totals: sums.Totals) -> None:
        write = partial(self._folder.history.put_document, sums.DOCUMENT, totals.model_dump_json())
        await self._recorder.persist("the history", write)

    async def write_model(
        self,
        name: str,
        model: models.ModelBytes,
        round: int,
        absent: Collection[str],
        reason: str | None = None,
    ) -> None:
        card = self._folder.history.document(CARD_DOCUMENT)
        privacy = models.privacy_of(self._roster.sites, self._roster.attendance.privacy)
        provenance = models.Provenance(round, card, sorted(absent), reason, privacy)
        write = partial(models.write_model, self._folder.directory / name, model, provenance)
        await self._recorder.persist(name, write, in_thread=True)

    async def finish(
        self, model: models.ModelBytes, round: int, trained: Collection[str], confirmed: list[str]
    ) -> pb.End:
        """Write the final model, which the `confirmed` sites hold. Return what to tell them all."""
        folder = self._folder
        ending, is_news = folder.progress.ending, not folder.progress.delivered
        if ending is None or is_news:
            ending = await self._ending(round, trained, confirmed)
        if is_news or not (folder.directory / models.FINAL_MODEL).exists():
            await self.write_model(models.FINAL_MODEL, model, round, ending.absent, ending.reason)
        if is_news:
            record = partial(folder.record, ending=ending, pause=None)
            await self._recorder.persist("the history", record)
            message = f"finished: {ending.reason}"
            self._recorder.note("finished", None, message, warn=ending.incomplete)
        best_round = self.scoreboard.best_round
        return pb.End(reason=ending.reason, incomplete=ending.incomplete, best_round=best_round)

    async def _ending(self, round: int, trained: Collection[str], confirmed: list[str]) -> Ending:
        roster, settings, stop = self._roster, self._folder.settings, self._folder.progress.ending
        all_asked = round and not settings.clients_per_round
        untrained = roster.sites.keys() - trained if all_asked else ()
        account = give_account(roster, round, untrained, confirmed)
        roster.confirm(set(confirmed).difference(account.absent))
        done = f"trained for {round} rounds" if round else "only evaluated"
        reason = await self._explain(stop.reason if stop else done, account)
        ending = Ending(reason=reason, round=round, rounds=settings.rounds, delivered=True)
        ending.absent, ending.incomplete = account.absent, bool(account.remarks)
        return ending

    async def _explain(self, reason: str, account: Account) -> str:
        """Return the whole reason for the ending, and keep the last model that had every site."""
        remarks, folder, attendance = list(account.remarks), self._folder, self._roster.attendance
        round, newer = attendance.fullest_round, attendance.newer
        is_kept = 0 < round < folder.history.last_round() and round in folder.checkpoints.rounds()
        if is_kept and not newer.issuperset(account.absent):
            await self._copy_round(round, models.COMPLETE_MODEL, newer)
            had = f"every site but {some(newer)}" if newer else "every site"
            remarks.append(f"{models.COMPLETE_MODEL} is round {round}, which had {had}")
        return "; ".join([reason, *remarks])
