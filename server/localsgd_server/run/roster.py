"""The sites of a run. Once a site has taken part it stays listed, so that its absence shows."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from localsgd_common.status import ClientStatus
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.updates import Turnout

Presence = Literal["connected", "grace", "lost", "left"]
"""In `grace`, a site's connection has ended but rounds still wait for it to come back."""

_GONE = {"lost": "its connection was lost", "left": "it left"}


@dataclass
class Member:
    """What the coordinator knows of one site. Only `Roster` changes it."""

    presence: Presence = "connected"
    grace_ends: float = 0.0
    late: bool = False
    """It missed a deadline or a round, and has not been heard from since."""
    instance: int | None = None
    """Tells one process from the next under this name."""
    restarted: bool = False
    """This process replaced another and has not answered yet, so it may be in a crash loop."""
    asked_at: float | None = None
    active_at: float = 0.0
    """When it was asked, or its transfer last moved."""
    seconds: float = 0.0
    """How long its last round of training took."""
    examples: int = 0
    device: str = ""
    evaluates: bool = False
    min_sites: int = 0
    """Its policy's least number of sites in a secure sum."""
    admitted: bool = False
    """The run has begun with it, or taken it in since."""
    is_new: bool = False
    """It was taken in after the last commit, perhaps too late to be asked for the next round."""
    finished: bool = False
    """It has confirmed that it has the final model."""
    exhausted: bool = False
    """It has said that its privacy budget can pay for no more."""

    @property
    def expected(self) -> bool:
        """Whether a round that opens now would ask it, and wait for it."""
        return self.presence in ("connected", "grace") and not self.late


class Absence(BaseModel):
    since: int
    """The first of the rounds in a row that have gone without the site."""
    why: str
    rejected: bool = False
    """It does answer, but its updates are left out."""


class Attendance(BaseModel):
    """The part of the roster that is saved with each round."""

    rounds: int = 0
    expected: list[str] = []
    absent: dict[str, Absence] = {}
    missed: dict[str, int] = {}
    """How many rounds in all have gone without each site."""
    evaluators: set[str] = set()
    members: set[str] = set()
    fullest_round: int = 0
    """The last round that had every site that the run then knew of."""
    newer: set[str] = set()
    """The sites that it has learnt of since."""
    privacy: dict[str, dict[str, float]] = {}
    """Each site's `epsilon` and `delta`. Empty for good once it has joined without privacy."""
    began_openly: bool = False
    """The first model may hold any site's data without privacy."""

    @property
    def complete_round(self) -> int:
        """The last round that had every site, or 0."""
        return 0 if self.newer else self.fullest_round


class Roster:
    """The sites by name, and the account of which rounds went without them."""

    def __init__(self, grace: float) -> None:
        self.sites: dict[str, Member] = {}
        self.attendance = Attendance()
        self._grace = grace

    def expected(self) -> list[str]:
        return sorted(name for name, site in self.sites.items() if site.expected)

    def connected(self) -> list[str]:
        return sorted(name for name, site in self.sites.items() if site.presence == "connected")

    # Coming and going

    def join(self, name: str, now: float, instance: int, late: bool | None) -> Member:
        """A site has connected. With `late` None, it stays as late as it was."""
        site = self.sites.setdefault(name, Member())
        site.restarted = site.instance not in (None, instance)
        site.instance = instance
        # Reconnecting resets no deadline, or a stuck site on a bad line could hold the round.
        if site.presence in _GONE:
            site.active_at = now
        site.presence, site.late = "connected", site.late if late is None else late
        return site

    def describe(
        self, name: str, examples: int, device: str, evaluates: bool, min_sites: int = 0
    ) -> None:
        site = self.sites[name]
        site.examples, site.device = examples, device
        site.evaluates, site.min_sites = evaluates, min_sites
        if not evaluates:
            self.attendance.evaluators.discard(name)
        elif not self.attendance.rounds:  # Scores need a later one only once it has trained.
            self.attendance.evaluators.add(name)

    def begin_from(self, unprotected: list[str] | None) -> None:
        """Note whose data the first model holds without privacy. None means that anyone's may."""
        self.attendance.began_openly = unprotected is None
        self.attendance.privacy |= {name: {} for name in unprotected or ()}

    def is_unprotected(self, name: str) -> bool:
        return self.attendance.began_openly or self.attendance.privacy.get(name) == {}

    def note_spending(self, name: str, message: pb.Join | pb.Report) -> None:
        """Take in what a site says of its privacy. Old messages come again, so ε never falls."""
        spent = message.spent
        self.sites[name].exhausted = spent.exhausted
        if 0 <= spent.epsilon < math.inf and 0 < spent.delta < 1:
            self._raise_spending(name, spent.epsilon, spent.delta)
        elif isinstance(message, pb.Join):
            self.attendance.privacy[name] = {}

    def _raise_spending(self, name: str, epsilon: float, delta: float) -> None:
        known = self.attendance.privacy.get(name)
        if self.is_unprotected(name):
            self.attendance.privacy[name] = {}
        elif known is None or known["delta"] != delta or known["epsilon"] < epsilon:
            self.attendance.privacy[name] = {"epsilon": epsilon, "delta": delta}

    def lose(self, name: str, now: float) -> None:
        if (site := self.sites[name]).presence == "connected":
            site.presence, site.grace_ends = "grace", now + (0 if site.restarted else self._grace)

    def leave(self, name: str) -> None:
        self.sites[name].presence = "left"

    def end_graces(self, now: float) -> list[str]:
        """Give up on the sites whose grace has run out, and return them."""
        lost = [n for n, s in self.sites.items() if s.presence == "grace" and now >= s.grace_ends]
        for name in lost:
            self.sites[name].presence = "lost"
        return lost

    def admit(self, names: Iterable[str]) -> None:
        """Make these sites lasting members. Any other that never was one is forgotten."""
        for name in names:
            self.sites[name].admitted = True
        for name in [name for name, site in self.sites.items() if not site.admitted]:
            del self.sites[name]
            self.attendance.evaluators.discard(name)

    def take_in(self, name: str) -> None:
        """Admit a site to a run that has begun without it."""
        self.admit([name])
        self.sites[name].is_new = True
        self._count_as_missed(name)

    def _count_as_missed(self, name: str) -> None:
        """The run has a site that it did not know of, so none of its rounds had every site."""
        self.attendance.newer.add(name)
        if self.attendance.rounds:
            self.attendance.missed[name] = self.attendance.rounds

    def excuse(self, name: str, why: str) -> None:
        """List a site that was refused before it could join, so that the ending names it."""
        if not self.sites.get(name, Member()).admitted:
            self.sites[name] = Member("left", admitted=True)
            self.attendance.absent[name] = Absence(since=1, why=why)
            self.attendance.evaluators.discard(name)
            self._count_as_missed(name)

    def too_heavy(self, name: str, examples: int, limit: float) -> tuple[str, int, float] | None:
        """Return a site, its examples and its share, if that would pass `limit` once `name` joins.

        A site that the run has already taken in with its count is never the one.
        """
        counts = {
            n: s.examples
            for n, s in self.sites.items()
            if s.expected or (s.admitted and s.examples)
        }
        counts[name] = examples
        heaviest = max(counts, key=lambda each: counts[each])
        known = self.sites.get(heaviest, Member())
        share = counts[heaviest] / sum(counts.values())
        accepted = known.admitted and known.examples == counts[heaviest]
        if accepted or share <= limit or len(counts) < 2 or not all(counts.values()):
            return None
        return heaviest, counts[heaviest], share

    # Clocks

    def start_clock(self, name: str, now: float) -> None:
        self.sites[name].asked_at = self.sites[name].active_at = now

    def moved(self, name: str, now: float) -> None:
        """The site's transfer made progress, so its deadline starts again."""
        if site := self.sites.get(name):
            site.active_at = now

    def heard(self, name: str, now: float, worked: float | None = None) -> float:
        """The site has answered, in time or not. Return how long that took.

        `worked` is its own count of seconds, if it trained. An update that was ready before a
        restart arrives at once, which is no guide to the next.
        """
        site = self.sites[name]
        took = site.seconds if site.asked_at is None else now - site.asked_at
        if worked is not None:
            site.seconds = took = max(took, worked)
        site.late, site.restarted, site.asked_at, site.active_at = False, False, None, now
        return took

    def mark_late(self, name: str) -> None:
        self.sites[name].late = True

    # The account

    def take_attendance(self, round: int, turnout: Turnout, sampled: bool) -> None:
        """Enter a round that is being committed."""
        account, counted = self.attendance, set(turnout.counted)
        account.rounds = round
        lacks_newcomer = any(s.is_new and n not in counted for n, s in self.sites.items())
        for name, site in self.sites.items():
            before, is_new, site.is_new = account.absent.pop(name, None), site.is_new, False
            if name in counted:
                if site.evaluates:
                    account.evaluators.add(name)
                continue
            since = before.since if before else round
            if name in turnout.rejected:
                why = f"its update was left out, as {turnout.rejected[name]}"
                absence = Absence(since=since, why=why, rejected=True)
            elif name in turnout.missing or not site.expected:
                why = _GONE.get(site.presence, "it did not answer in time")
                why = "its privacy budget is spent" if site.exhausted else why
                never_joined = before and site.instance is None
                absence = before if before and never_joined else Absence(since=since, why=why)
            elif before and (before.rejected or not sampled):
                absence = before
            elif sampled or is_new:
                continue
            else:
                absence = Absence(since=since, why="it was away when the round began")
            account.absent[name] = absence
            account.missed[name] = account.missed.get(name, 0) + 1
        if not account.absent and not lacks_newcomer:
            account.fullest_round, account.newer = round, set()

    def confirm(self, names: Collection[str]) -> None:
        """These sites have the final model, and have been part of the run up to its end."""
        for name, site in self.sites.items():
            site.finished = name in names

    def state(self) -> Attendance:
        self.attendance.expected, self.attendance.members = self.expected(), set(self.sites)
        return self.attendance

    def restore(self, attendance: Attendance, shown: Iterable[ClientStatus]) -> None:
        """Take over a saved round's account, and the sites that the last status has `shown`."""
        attendance.privacy |= self.attendance.privacy  # A rollback gives nothing back.
        self.attendance = attendance
        for each in shown:
            if each.epsilon is not None and each.delta:
                self._raise_spending(each.name, each.epsilon, each.delta)
            elif each.examples:
                attendance.privacy[each.name] = {}
            site = Member("left" if each.state == "left" else "lost", admitted=True)
            site.examples, site.device = each.examples, each.device
            site.finished = each.state == "finished" and each.name not in attendance.absent
            self.sites.setdefault(each.name, site)
        self.recall([*attendance.expected, *attendance.absent])

    def recall(self, names: Iterable[str]) -> None:
        """List these sites, which an earlier process knew of."""
        for name in names:
            self.sites.setdefault(name, Member("lost", admitted=True))
        for name in self.sites.keys() - self.attendance.members:  # It came after the saved round.
            self._count_as_missed(name)

    def expect_back(self, until: float, seconds: dict[str, float]) -> None:
        """Wait for the sites that the saved round expected. `seconds` are their last times."""
        for name in self.attendance.expected:
            site = self.sites[name]
            site.presence, site.grace_ends, site.seconds = "grace", until, seconds.get(name, 0.0)
