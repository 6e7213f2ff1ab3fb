"""The agent: it weighs each offer, starts the site's command, and says how that goes.

A turn goes ASKING (if the policy wants approval), RUNNING, and then DECLINED, FAILED or EXITED. It
is on disk until the coordinator says that it is over, so a restarted agent neither asks again nor
repeats a command that has done its work. One command runs at a time, and may outlive its turn.
"""

import logging
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.oversight.log import RunLog
from localsgd_client.oversight.turn import RUN_ID, Turn, digest_of, rules_of_agent, terms_of
from localsgd_client.policy import Policy, PolicyError
from localsgd_client.standing.command import Command, describe_exit
from localsgd_client.standing.folder import Activity, Record, SiteFolder
from localsgd_client.standing.standby import Standby
from localsgd_common.errors import StorageError
from localsgd_common.limits import MAX_REASON
from localsgd_protos.standby_pb2 import Notice, Offer, SiteState

logger = logging.getLogger("localsgd.site")

TICK_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 60
STORAGE_PAUSE_SECONDS = 2.0
RUN_ID_MARK = "{RUN_ID}"
"""In a command's words, it stands for the run's id, which is nothing but hexadecimal digits."""


@dataclass(frozen=True, kw_only=True)
class Duties:
    """What a site has told its agent."""

    tasks: Mapping[str, Sequence[str]]
    """The commands by name. The one without a name is ""."""
    policy: Policy | None = None
    restarts: int = 3
    linger: float = 3600.0
    """Seconds for which the command of a finished run may keep the next run waiting."""


@dataclass
class _Start:
    command: Command
    record: Record
    log_offset: int
    has_finished: bool = False
    """Its run has."""
    in_the_way_since: float | None = None


class Agent:
    def __init__(self, endpoint: Endpoint, folder: SiteFolder, duties: Duties) -> None:
        self._endpoint, self._folder, self._duties = endpoint, folder, duties
        self._rules = rules_of_agent(duties.policy)
        self._record: Record | None = None
        self._is_offered = False
        """This process has seen the record's offer, and checked it against today's policy."""
        self._notice: Notice | None = None
        """The coordinator's last, until all that follows from it has been done."""
        self._start: _Start | None = None
        self._not_before = 0.0
        self._trouble = ""
        """Why the site's folder cannot be written, as on a full disk."""

    def run(self, stop: threading.Event) -> None:
        """Serve until `stop` is set. Raise if the coordinator turns the site away."""
        with self._folder.owned():
            record = self._record = self._folder.record()
            if record and record.activity in ("DECLINED", "FAILED"):
                # Whoever restarts the agent may have mended the policy, the script or the data.
                record.activity, record.reason, record.restarts = "RUNNING", "", 0
            self._clear_states()  # The last agent may have been killed before it could.
            with closing(Standby(self._endpoint, self._state())) as standby:
                try:
                    while not stop.is_set():
                        self._serve(standby)
                        standby.tell(self._state())
                        stop.wait(STORAGE_PAUSE_SECONDS if self._trouble else 0)
                finally:
                    self._stop_command()
                    while self._start:
                        time.sleep(TICK_SECONDS)
                        self._watch_command()

    def _serve(self, standby: Standby) -> None:
        """Do what is due. What a full disk prevents is tried again, so each step logs first."""
        self._notice = standby.receive(TICK_SECONDS) or self._notice
        try:
            self._watch_command()
            if self._notice:
                self._take(self._notice)
                self._notice = None
            self._advance()
            self._trouble = ""
        except StorageError as error:
            if str(error) != self._trouble:
                logger.error("%s; trying again", error)
            self._trouble = str(error)

    def _state(self) -> SiteState:
        state = SiteState(tasks=sorted(self._duties.tasks))
        if record := self._record:
            state.run_id, state.turn, state.restarts = record.run_id, record.turn, record.restarts
            state.activity = getattr(SiteState, record.activity)
            state.reason = record.reason[:MAX_REASON]
            if record.activity == "RUNNING" and self._start and self._start.record is not record:
                state.reason = "its command for an earlier run has yet to end"
        if self._trouble:
            state.reason = "it cannot write to its state folder, and keeps trying"
        return state

    # What the coordinator says

    def _take(self, notice: Notice) -> None:
        if self._record and notice.outcome and notice.outcome_of == self._record.turn:
            self._end_turn(self._record, notice)
        if not notice.HasField("offer"):
            return
        offer, record = notice.offer, self._record
        if not (re.fullmatch(RUN_ID, offer.run.run_id) and offer.turn):
            logger.error("the coordinator offers a run with a malformed id")
            return
        offered = Record(
            turn=offer.turn,
            run_id=offer.run.run_id,
            name=offer.name[:MAX_REASON],
            task=offer.task[:MAX_REASON],
            terms=terms_of(offer.run),
        )
        if record is None:
            self._begin_turn(offered, offer)
        elif record.turn != offer.turn or record.activity == "EXITED":
            return
        elif record.code != offered.code:
            self._change_terms(record, offered, offer)
        elif not self._is_offered:
            self._weigh(record, offer)

    def _begin_turn(self, record: Record, offer: Offer) -> None:
        self._log_offer(record)
        self._record, self._not_before = record, 0.0
        self._weigh(record, offer)

    def _change_terms(self, record: Record, offered: Record, offer: Offer) -> None:
        if self._rules.approve or (record.run_id, record.task) != (offered.run_id, offered.task):
            self._stop_command(record)
            offered.restarts = record.restarts
            self._begin_turn(offered, offer)
        else:
            self._log_offer(offered)
            record.name, record.terms = offered.name, offered.terms
            self._weigh(record, offer)

    def _log_offer(self, record: Record) -> None:
        self._log(record).add("offered", name=record.name, task=record.task, terms=record.terms)
        logger.info("the run %r (%s) is on offer", record.name, record.run_id)

    def _weigh(self, record: Record, offer: Offer) -> None:
        self._is_offered = True
        try:
            self._words(record)
            self._rules.check_run(offer.run)
        except PolicyError as error:
            self._stop_command(record)
            self._become(record, "DECLINED", str(error))
            return
        if self._rules.approve and not record.is_approved:
            self._ask(record)
        else:
            record.activity, record.reason = "RUNNING", ""
            self._folder.keep(record)

    def _words(self, record: Record) -> Sequence[str]:
        tasks = self._duties.tasks
        if not record.task and len(tasks) == 1:
            return next(iter(tasks.values()))
        if record.task not in tasks:
            names = ", ".join(filter(None, sorted(tasks))) or "only one without a name"
            wanted = f"no task {record.task[:70]!r}" if record.task else "several tasks"
            raise PolicyError(f"this site has {wanted}; it offers {names}")
        return tasks[record.task]

    def _end_turn(self, record: Record, notice: Notice) -> None:
        has_finished, reason = notice.outcome == Notice.FINISHED, notice.reason[:MAX_REASON]
        word = "finished" if has_finished else "stopped"
        if not has_finished:
            self._stop_command(record)
        elif self._start and self._start.record is record:
            self._start.has_finished = True
        self._log(record).add(word, reason=reason)
        logger.info("the run %r has %s%s", record.name, word, reason and f": {reason}")
        self._record = None
        self._folder.keep(None)
        self._clear_states()

    def _clear_states(self) -> None:
        busy = self._record, self._start and self._start.record
        self._folder.clear_states([each.run_id for each in busy if each])

    # What the site does

    def _ask(self, record: Record) -> None:
        record.is_approved = False
        self._become(record, "ASKING", "a person at the site has yet to approve the run")
        logger.warning("to see the run %r and decide, use `localsgd approve`", record.name)

    def _advance(self) -> None:
        if not ((record := self._record) and self._is_offered):
            return
        if record.activity == "ASKING":
            self._take_decision(record)
        if record.activity != "RUNNING" or time.monotonic() < self._not_before:
            return
        if (start := self._start) is None:
            self._start_command(record)
        elif start.record is not record:
            start.in_the_way_since = start.in_the_way_since or time.monotonic()
            if time.monotonic() - start.in_the_way_since >= self._duties.linger:
                start.command.stop()

    def _take_decision(self, record: Record) -> None:
        if (decision := self._folder.decision()) and decision.code == record.code:
            record.is_approved = decision.is_approved
            if decision.is_approved:
                self._log(record).add("approved", code=record.code)
                record.activity, record.reason = "RUNNING", ""
                self._folder.keep(record)
            else:
                self._become(record, "DECLINED", "a person at the site has declined the run")
            self._folder.decide(None)

    def _start_command(self, record: Record) -> None:
        words = [word.replace(RUN_ID_MARK, record.run_id) for word in self._words(record)]
        log = self._log(record)
        turn = Turn(
            site=self._endpoint.name,
            run_id=record.run_id,
            state_dir=self._folder.state_dir,
            folder=self._folder.run(record.run_id),
            lease=self._folder.new_lease(),
            policy=self._duties.policy,
            approved=digest_of(record.terms) if self._rules.approve else None,
        )
        log.add("started", command=words)
        offset = log.size
        try:
            self._start = _Start(Command(words, turn), record, offset)
        except OSError as error:
            self._become(record, "FAILED", f"its command cannot be started: {error.strerror}")

    def _stop_command(self, record: Record | None = None) -> None:
        """Stop the command of that turn, or of any."""
        if self._start and (record is None or self._start.record is record):
            self._start.command.stop()

    def _watch_command(self) -> None:
        if (start := self._start) is None or (code := start.command.poll()) is None:
            return
        start.command.close()
        self._start, record = None, start.record
        self._log(record).add("ended", code=code)
        if start.has_finished:
            if code:
                logger.warning("after the run %r, %s", record.name, describe_exit(code))
        elif record is self._record and not start.command.is_stopping:
            self._judge(record, code, start.log_offset)
        self._clear_states()

    def _judge(self, record: Record, code: int, log_offset: int) -> None:
        """Decide what follows a command that has ended by itself, before its turn has."""
        noted = {each["event"]: each for each in self._log(record).read(log_offset)}
        if "refused" in noted:
            self._become(record, "DECLINED", str(noted["refused"].get("reason")))
        elif "unapproved" in noted:
            self._ask(record)
        elif code == 0:
            self._become(record, "EXITED", "")
        elif "error" in noted:  # Its message may hold the site's paths or data, and so stays here.
            kind = str(noted["error"].get("kind"))
            self._become(
                record, "FAILED", f"its command ended with {kind}; the site's log says why"
            )
        elif record.restarts >= self._duties.restarts:
            self._become(record, "FAILED", f"{describe_exit(code)}, in try {record.restarts + 1}")
        else:
            pause = min(2 ** min(record.restarts, 16) - 1, LONGEST_PAUSE_SECONDS)
            logger.warning("%s; starting it again in %d s", describe_exit(code), pause)
            self._not_before = time.monotonic() + pause
            record.restarts, record.reason = record.restarts + 1, describe_exit(code)
            self._folder.keep(record)

    def _become(self, record: Record, activity: Activity, reason: str) -> None:
        record.activity, record.reason = activity, reason
        self._folder.keep(record)
        self._log(record).add(activity.lower(), reason=reason)
        if activity in ("DECLINED", "FAILED"):
            logger.error("%s the run %r: %s", activity.lower(), record.name, reason)

    def _log(self, record: Record) -> RunLog:
        return RunLog(self._folder.run(record.run_id))
