"""The round as a state machine: who is asked, who is waited for, and what happens next.

It has no sockets, tensors or clock. What the sites do and the time go in through its methods, and
`decide` says what the coordinator should do now.

A run gathers its sites, and from then on goes round one loop. In READY the coordinator opens a
request, which is one of the four phases in `TASKS`. The request asks some sites and waits for those
that are expected to answer. If it would fall short of its quorum it asks others, or asks again.
When nobody else is waited for it is CLOSED, and once the coordinator has acted on the answers the
machine is READY again. `TRANSITIONS` lists every move, and any other raises.

Under secure aggregation the answers hold no updates. Before the request closes, the `STEPS` of a
sum interrupt it, and each asks and waits as a request does.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from localsgd_common.settings import Settings
from localsgd_common.text import some
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.phases import (
    STEPS,
    TASKS,
    TRANSITIONS,
    Advance,
    Ask,
    Close,
    Decision,
    Fail,
    Open,
    Phase,
    Screen,
    Sum,
)
from localsgd_server.run.poll import Poll
from localsgd_server.run.roster import Member, Roster
from localsgd_server.run.sample import ranked

ATTEMPTS_PER_ROUND = 3
# The default deadline is the largest of these three.
DEADLINE_FLOOR_SECONDS = 60.0
DEADLINE_TIMES_OTHERS = 10.0
DEADLINE_TIMES_OWN = 3.0
# An objection to a secure sum lasts until a person acts.
RETRY_SECONDS = 3.0


class RoundMachine:
    """The phase of a run, its roster, and the request that is open."""

    def __init__(self, settings: Settings) -> None:
        self.roster = Roster(settings.grace)
        self.phase = Phase.GATHERING
        self.ending: pb.End | None = None
        """How the run has ended, once it has."""
        self.round = 0
        """The round that the last request belongs to."""
        self.needed = settings.clients
        """How many sites end the gathering."""
        self._settings = settings
        self._clear()

    def _clear(self) -> None:
        self.request = Poll()
        self._poll = self.request
        """The open step of a secure sum, or else the request."""
        self._interrupted: Phase | None = None

    @property
    def asked(self) -> set[str]:
        return self._poll.asked

    @property
    def awaited(self) -> set[str]:
        return self._poll.awaited

    @property
    def answered(self) -> set[str]:
        return self._poll.answered

    @property
    def rejected(self) -> dict[str, str]:
        return self._poll.rejected

    @property
    def is_summing(self) -> bool:
        return self._interrupted is not None

    @property
    def task(self) -> Phase:
        """The phase, or the one that a secure sum has interrupted."""
        return self._interrupted or self.phase

    def _move(self, phase: Phase) -> None:
        if phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"a run cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    # What the coordinator does

    def open(self, phase: Phase, round: int, now: float, only: set[str] | None = None) -> list[str]:
        """Open a request, and return who is asked. The same roster gives the same sample."""
        self._move(phase)
        self._clear()
        self.round = round
        names = [name for name in self.roster.expected() if only is None or name in only]
        if phase is Phase.FINAL_EVALUATION:
            self.asked.update(self.roster.connected())  # Late sites too, but nobody waits for them.
        elif phase is Phase.FIRST_UPLOAD:
            names = names[:1]
        elif phase is Phase.TRAINING and self._settings.clients_per_round:
            names = self._ranked(names)[: self._settings.clients_per_round]
        self._ask(names, now)
        return sorted(self.asked)

    def ready(self) -> None:
        """The last request has been dealt with, or is given up."""
        self._move(Phase.READY)
        self._clear()

    def end(self, ending: pb.End) -> None:
        self._move(Phase.ENDED)
        self.ending = ending

    def excuse(self, count: int, refusals: Mapping[str, str]) -> None:
        """Begin without `count` of `clients`, whose data was refused for these reasons."""
        self.needed = self._settings.clients - count
        for name, why in refusals.items():
            self.roster.excuse(name, why)

    def restart_clocks(self, now: float) -> None:
        """The coordinator itself held the request up, which is no site's fault."""
        for name in self.awaited:
            self.roster.start_clock(name, now)

    # Secure sums

    def open_step(self, phase: Phase, names: list[str], needs: int, now: float) -> None:
        """Ask these sites for a step, which waits until it has `needs` replies."""
        self._interrupted = self.task
        self._move(phase)
        self._poll = Poll(asked=set(names), needs=needs)
        self._ask([name for name in names if self.roster.sites[name].expected], now)

    def abandon_sum(self) -> None:
        """Return to the request that the sum interrupted."""
        self._move(self.task)
        self._poll, self._interrupted = self.request, None
        self.request.drop(self.request.unanswered)  # An answer that came meanwhile was turned away.

    def end_sum(self, survivors: Collection[str]) -> None:
        """Let the request close. Of those who trained, only the `survivors` count."""
        if self._interrupted:
            self.abandon_sum()
        if self.phase is Phase.TRAINING:
            self.request.drop(self.answered.difference(survivors))
        self._poll.screened = True

    def object(self, reasons: Mapping[str, str], now: float) -> None:
        """Go on without these sites if the round can, and otherwise ask them again in a while."""
        rest = self.answered - reasons.keys()
        if len(rest) >= self._quorum_of(rest) and rest >= self._required:
            self.answered.difference_update(reasons)
            self.rejected.update(reasons)
            self.request.objections = {}
        elif reasons:
            self.request.objections, self.request.retry_at = dict(reasons), now + RETRY_SECONDS

    def recall(self, request: Poll) -> None:
        """Put the open request as it was when its sum was sealed, before a restart."""
        self.roster.recall(request.asked)
        self._poll = self.request = request

    # What sites do

    def join(self, name: str, now: float, *, instance: int = 0, behind: bool = False) -> None:
        """A site has connected. It is `behind` if it is still busy with a round that has closed."""
        site = self.roster.join(name, now, instance, None if self.owes(name) else behind)
        if not site.admitted and self.phase is not Phase.GATHERING:
            self.roster.take_in(name)
        if site.restarted:  # The new process may have been put right.
            self.request.rejections.pop(name, None)
        self._await_if_due(name, now)

    def leave(self, name: str) -> None:
        self.roster.leave(name)
        self.awaited.discard(name)

    def owes(self, name: str) -> bool:
        """Whether an answer from this site would count now."""
        done = name in self.answered or name in self.rejected
        return name in self.asked and not done and (self.phase in TASKS or self.phase in STEPS)

    def pass_over(self, name: str, now: float) -> None:
        """The site has refused a step. It is asked again if it joins again."""
        self.roster.heard(name, now)
        self.awaited.discard(name)

    def answer(self, name: str, now: float, worked: float = 0.0) -> bool:
        """A whole, valid answer has arrived, after `worked` seconds. Return whether it counts."""
        if not self.owes(name):
            return False
        took = self.roster.heard(name, now, worked if self.phase is Phase.TRAINING else None)
        self._poll.answer(name, took)
        return True

    def reject(self, name: str, reason: str, now: float, *, diverged: bool = False) -> None:
        """The site's answer, which may have counted until now, does not count."""
        if self.owes(name):
            self.roster.heard(name, now, 0.0)
        elif name not in self.answered:
            return
        self._poll.reject(name, reason, diverged)

    def caught_up(self, name: str, now: float) -> None:
        """The site has answered a request that is over. If it was late, it is expected again."""
        if (site := self.roster.sites.get(name)) and site.late:
            self.roster.heard(name, now, 0.0)
            self._await_if_due(name, now)

    def withdraw(self, name: str) -> bool:
        """Stop counting this site's answer, unless the request has closed. Return if it had not."""
        if is_open := self.phase in TASKS or self.phase in (Phase.KEYS, Phase.MASKED_UPLOAD):
            self.answered.discard(name)
        return is_open

    def expire(self, now: float) -> list[tuple[str, Literal["lost", "late"]]]:
        """Stop waiting for the sites whose grace or deadline has run out, and return them."""
        expired: list[tuple[str, Literal["lost", "late"]]]
        expired = [(name, "lost") for name in self.roster.end_graces(now)]
        self.awaited.difference_update(name for name, _ in expired)
        others = self._poll.slowest if self.answered else self._slowest_substitute()
        for name in sorted(self.awaited - self._required):
            site = self.roster.sites[name]
            if now - site.active_at > self._patience(site, others):
                self.roster.mark_late(name)
                self.awaited.remove(name)
                expired.append((name, "late"))
        return expired

    # Decisions

    def decide(self, now: float) -> Decision | None:
        """Return what to do next, or None to wait for the `reason`."""
        if self.phase is Phase.GATHERING and self._has_gathered():
            self.roster.admit(self.roster.connected())
            self.ready()
        if self.phase is Phase.READY:
            return Open()
        if self.phase in STEPS and not (self.awaited or self.is_short):
            self._move(Phase.STEP_CLOSED)
            return Advance(sorted(self.answered))
        if self.phase not in TASKS:
            return None
        secure = self._settings.secure_aggregation and self.phase is not Phase.FIRST_UPLOAD
        if not (secure and self._poll.screened):
            if self.is_short:
                return self._top_up(now)
            if self.awaited or now < self._poll.retry_at:
                return None
            if self._poll.objections and (spare := self._spare()):
                self._ask(spare, now)  # With them, the round may do without those who object.
                return Ask(spare)
            if secure:
                return Sum(sorted(self.answered))
        if self.phase is Phase.TRAINING and not self._poll.screened:
            self._poll.screened = True
            return Screen(sorted(self.answered))
        phase = self.phase
        self._move(Phase.CLOSED)
        return Close(phase, self._poll.turnout())

    @property
    def quorum(self) -> int:
        """How many answers the open request needs."""
        if self.phase is Phase.TRAINING:
            return self._quorum_of(self.answered | self.awaited)
        return self._poll.needs or int(self.phase is Phase.FIRST_UPLOAD)

    def _quorum_of(self, names: Iterable[str]) -> int:
        if not self._settings.secure_aggregation:
            return self._settings.quorum
        return max([self._settings.least_in_sum, *(self.roster.sites[n].min_sites for n in names)])

    @property
    def stalled(self) -> bool:
        """Whether nothing can happen until more sites come."""
        return self.phase is Phase.GATHERING or self.is_short or bool(self.objections)

    @property
    def is_short(self) -> bool:
        return len(self.answered) + len(self.awaited) < self.quorum or bool(self.lacking)

    @property
    def objections(self) -> Mapping[str, str]:
        """What stopped the last attempt at a sum, until one gets past the shares."""
        is_trying = self.phase in (Phase.TRAINING, Phase.KEYS, Phase.SHARES)
        return self.request.objections if is_trying and not self.request.screened else {}

    @property
    def out_of_budget(self) -> set[str]:
        """The sites that have spent their privacy budgets, if no round can do without them."""
        if self.phase is not Phase.TRAINING or not self.stalled:
            return set()
        spent = {name for name, site in self.roster.sites.items() if site.exhausted}
        is_short = len(self.roster.sites) - len(spent) < self.quorum
        return spent if is_short or spent & self._required else set()

    @property
    def _required(self) -> set[str]:
        return set(self._settings.required if self.phase is Phase.TRAINING else ())

    @property
    def lacking(self) -> set[str]:
        """The required sites that have not joined; or have not answered, and are not about to."""
        if self.phase is Phase.GATHERING:
            return set(self._settings.required).difference(self.roster.connected())
        return {n for n in self._required if n not in self.answered and n not in self.awaited}

    def _has_gathered(self) -> bool:
        if len(self.roster.sites) < self.needed:
            return False
        return len(self.roster.connected()) >= self.needed and not self.lacking

    def _free(self) -> list[str]:
        return [name for name in self.roster.connected() if not self.roster.sites[name].late]

    def _spare(self) -> list[str]:
        return self._ranked([name for name in self._free() if name not in self.asked])

    def _top_up(self, now: float) -> Ask | Fail | None:
        sites, lacking = self.roster.sites, self.lacking
        spent = sorted(
            n for n, count in self._poll.rejections.items() if count >= ATTEMPTS_PER_ROUND
        )
        spare = self._spare()
        again = [name for name in self._free() if name in self.rejected and name not in spent]
        short = max(0, self.quorum - len(self.answered) - len(self.awaited))
        if names := [n for n in spare + again if n in lacking] or (spare + again)[:short]:
            diverged = not self._poll.diverged.isdisjoint(names)
            self._ask(names, now)
            return Ask(names, diverged)
        reachable = max(len(sites), self._settings.clients) - len(spent)
        if not spent or (reachable >= self.quorum and lacking.isdisjoint(spent)):
            return None
        wanted = f"{self.quorum} good updates" if reachable < self.quorum else "a required update"
        self._move(Phase.CLOSED)
        return Fail(
            f"round {self.round} cannot get {wanted}: those of {some(spent)} were rejected "
            f"{ATTEMPTS_PER_ROUND} times ({self.rejected[spent[0]]})",
            blame_model=len(self._poll.diverged - self.answered) > len(self.asked) / 2,
        )

    def _ask(self, names: list[str], now: float) -> None:
        for name in names:
            self.rejected.pop(name, None)
            self.roster.start_clock(name, now)
        self.asked.update(names)
        self.awaited.update(names)

    def _await_if_due(self, name: str, now: float) -> None:
        if self.phase is Phase.FINAL_EVALUATION and name not in self.asked:
            self._ask([name], now)
        if self.owes(name) and self.roster.sites[name].expected:
            self.awaited.add(name)
        else:
            self.awaited.discard(name)

    def resting_next(self) -> set[str]:
        """Under `overlap`, return the sites that the next round's sample will leave out."""
        settings = self._settings
        if not (settings.overlap and (size := settings.clients_per_round)):
            return set()
        return set(ranked(self.roster.expected(), self.round + 1, settings)[size:])

    def _ranked(self, names: list[str]) -> list[str]:
        return ranked(names, self.round, self._settings) if self.phase is Phase.TRAINING else names

    def _slowest_substitute(self) -> float:
        """Until somebody answers, a deadline helps only if a site that was not asked could."""
        sites = self.roster.sites
        spare = [site.seconds for n, site in sites.items() if site.expected and n not in self.asked]
        if spare and self.phase is Phase.FIRST_UPLOAD:
            return 0.0  # Handing over weights takes no training.
        return max(spare, default=0.0) or float("inf")

    def _patience(self, site: Member, others: float) -> float:
        if self._settings.round_timeout:
            return self._settings.round_timeout
        by_others = DEADLINE_TIMES_OTHERS * others
        return max(DEADLINE_FLOOR_SECONDS, by_others, DEADLINE_TIMES_OWN * site.seconds)
