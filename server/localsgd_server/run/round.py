"""The round state machine: who is asked, who is waited for, and when a round closes.

It has no sockets, tensors or clock. Events and the time go in, and `decide` says what to do next.
Round 0 asks one client for the initial weights, and the final round only hands out the result.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import xxhash

from localsgd_common.settings import Settings

# After a restart every client has to notice and dial again, which takes longer than one reconnect.
RESUME_GRACE_SECONDS = 15.0
ATTEMPTS_PER_ROUND = 3
# The default deadline is the largest of these three.
DEADLINE_FLOOR_SECONDS = 60.0
DEADLINE_TIMES_OTHERS = 10.0
DEADLINE_TIMES_OWN = 3.0


@dataclass
class Member:
    presence: Literal["connected", "grace", "lost", "left"] = "connected"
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
    """How long it took to answer last time."""

    @property
    def expected(self) -> bool:
        return self.presence in ("connected", "grace") and not self.late


@dataclass(frozen=True)
class Begin:
    """Enough clients have joined: open a round."""


@dataclass(frozen=True)
class Ask:
    """The round is short of its quorum: send it to these clients too, or again."""

    names: list[str]


@dataclass(frozen=True)
class Close:
    """Nobody else is waited for. Each list is in name order."""

    counted: list[str]
    missing: list[str]
    rejected: dict[str, str]


@dataclass(frozen=True)
class Fail:
    reason: str


class Rounds:
    """The members of a run, and the round that is open."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.members: dict[str, Member] = {}
        self.phase: Literal["gathering", "open", "closed"] = "gathering"
        self.round = 0
        self.final = False
        self.asked: set[str] = set()
        self.awaited: set[str] = set()
        self.reported: set[str] = set()
        self.rejected: dict[str, str] = {}
        self._rejections: Counter[str] = Counter()
        self._slowest = 0.0
        self._needed = settings.clients

    # Coming and going

    def join(self, name: str, now: float, *, instance: int = 0, behind: bool = False) -> None:
        """A client connected. It is `behind` if it is still busy with a round that has closed."""
        member = self.members.setdefault(name, Member())
        member.restarted = member.instance not in (None, instance)
        member.instance = instance
        if member.restarted:
            self._rejections.pop(name, None)  # The new process may have been put right.
        # Reconnecting resets no deadline, or a stuck client on a bad line could hold the round.
        if member.presence in ("lost", "left"):
            member.active_at = now
        member.presence = "connected"
        member.late = member.late if self.owes(name) else behind
        self._await_if_due(name)

    def caught_up(self, name: str, now: float) -> None:
        """It answered a round that is over. If it was late, rounds may count on it again."""
        member = self.members[name]
        if member.late:
            self._heard(name, now)
            member.active_at = now
            self._await_if_due(name)

    def _await_if_due(self, name: str) -> None:
        if self.final and name not in self.reported:
            self.asked.add(name)
        if self.owes(name) and self.members[name].expected:
            self.awaited.add(name)
        else:
            self.awaited.discard(name)

    def lose(self, name: str, now: float) -> None:
        member = self.members[name]
        if member.presence == "connected":
            grace = 0 if member.restarted else self.settings.grace
            member.presence, member.grace_ends = "grace", now + grace

    def leave(self, name: str) -> None:
        self.members[name].presence = "left"
        self.awaited.discard(name)

    def expect(
        self, names: Iterable[str], now: float, seconds: Mapping[str, float] | None = None
    ) -> None:
        """Wait for the clients of a run that was stopped. `seconds` are their last times."""
        grace_ends = now + max(self.settings.grace, RESUME_GRACE_SECONDS)
        for name in names:
            self.members[name] = Member("grace", grace_ends, seconds=(seconds or {}).get(name, 0.0))

    def excuse(self, count: int) -> None:
        """Begin without this many of `clients`, which were refused before they could join."""
        self._needed = self.settings.clients - count

    def roster(self) -> list[str]:
        return sorted(name for name, member in self.members.items() if member.expected)

    def connected(self) -> list[str]:
        return sorted(n for n, member in self.members.items() if member.presence == "connected")

    # One round

    def open(self, round: int, now: float, *, final: bool = False) -> list[str]:
        """Open a round, and return who is asked. The same roster gives the same sample."""
        self.phase, self.round, self.final = "open", round, final
        self.asked, self.awaited, self.reported, self.rejected = set(), set(), set(), {}
        self._rejections.clear()
        self._slowest = 0.0
        names = self.roster()
        if final:
            # Those who are late get the result too, but are not waited for.
            self.asked.update(self.connected())
        elif sample := (1 if round == 0 else self.settings.clients_per_round):
            names = self._ranked(names)[:sample]
        self._ask(names, now)
        return sorted(self.asked)

    def owes(self, name: str) -> bool:
        """Whether an answer from this client would count now."""
        answered = name in self.reported or name in self.rejected
        return self.phase == "open" and name in self.asked and not answered

    def moved(self, name: str, now: float) -> None:
        """Its transfer made progress, so its deadline starts again."""
        self.members[name].active_at = now

    def restart_clocks(self, now: float) -> None:
        """The coordinator itself held the round up, which is no client's fault."""
        for name in self.awaited:
            self.members[name].asked_at = self.members[name].active_at = now

    def _heard(self, name: str, now: float) -> None:
        """It finished what it was asked, in time or not, and is free for another round."""
        member = self.members[name]
        if member.asked_at is not None:
            member.seconds = now - member.asked_at
        member.late, member.restarted, member.asked_at = False, False, None

    def report(self, name: str, now: float, worked: float = 0.0) -> bool:
        """A whole, valid update arrived, the fruit of `worked` seconds. Return if it counts."""
        if not self.owes(name):
            return False
        self._heard(name, now)
        self.reported.add(name)
        self.awaited.discard(name)
        # An update that was ready before a restart arrives at once, which is no guide to the rest.
        member = self.members[name]
        member.seconds = max(member.seconds, worked)
        self._slowest = max(self._slowest, member.seconds)
        return True

    def reject(self, name: str, reason: str, now: float) -> None:
        if self.owes(name):
            self._heard(name, now)
            self.rejected[name] = reason
            self._rejections[name] += 1
            self.awaited.discard(name)

    def withdraw(self, name: str) -> bool:
        """Stop counting this client's answer, unless the round has closed. Return if it had not."""
        if self.phase == "open":
            self.reported.discard(name)
        return self.phase == "open"

    def expire(self, now: float) -> list[tuple[str, Literal["lost", "late"]]]:
        """Stop waiting for those whose grace or deadline has run out, and return them."""
        expired: list[tuple[str, Literal["lost", "late"]]] = []
        others = self._slowest if self.reported else self._slowest_substitute()
        for name, member in self.members.items():
            if member.presence == "grace" and now >= member.grace_ends:
                member.presence = "lost"
                expired.append((name, "lost"))
            elif name in self.awaited and now - member.active_at > self._patience(member, others):
                member.late = True
                expired.append((name, "late"))
        self.awaited.difference_update(name for name, _ in expired)
        return expired

    # Decisions

    @property
    def quorum(self) -> int:
        return 0 if self.final else 1 if self.round == 0 else self.settings.quorum

    def decide(self, now: float) -> Begin | Ask | Close | Fail | None:
        """Return what to do next, or None to wait for the `reason`."""
        if self.phase == "gathering":
            if len(self.members) < self._needed:
                return None
            return Begin() if len(self.connected()) >= self._needed else None
        if self.phase == "closed":
            return None
        if (short := self.quorum - len(self.reported) - len(self.awaited)) > 0:
            return self._top_up(short, now)
        if self.awaited:
            return None
        self.phase = "closed"
        missing = self.asked - self.reported - self.rejected.keys()
        return Close(sorted(self.reported), sorted(missing), dict(sorted(self.rejected.items())))

    @property
    def stalled(self) -> bool:
        """Whether nothing can happen until more clients come."""
        short = len(self.reported) + len(self.awaited) < self.quorum
        return self.phase == "gathering" or (self.phase == "open" and short)

    @property
    def reason(self) -> str:
        if self.phase == "gathering":
            joined = len(self.connected())
            return f"waiting for clients: {joined} of {self._needed} have joined"
        if self.stalled:
            absent = {name for name, member in self.members.items() if not member.expected}
            absent.update(self.rejected)
            return (
                f"round {self.round} needs {self.quorum} updates and has {len(self.reported)}: "
                f"waiting for {_some(absent) or 'more clients'}"
            )
        if self.phase == "closed" or not self.awaited:
            return "saving the final model" if self.final else f"committing round {self.round}"
        what = "the final model" if self.final else f"round {self.round}"
        what = "initial weights" if self.round == 0 else what
        return f"{what}: waiting for {_some(self.awaited)}"

    def _top_up(self, short: int, now: float) -> Ask | Fail | None:
        free = [name for name in self.connected() if not self.members[name].late]
        spare = self._ranked([name for name in free if name not in self.asked])
        spent = sorted(n for n, count in self._rejections.items() if count >= ATTEMPTS_PER_ROUND)
        again = [name for name in free if name in self.rejected and name not in spent]
        if names := (spare + again)[:short]:
            self._ask(names, now)
            return Ask(names)
        if spent and max(len(self.members), self.settings.clients) - len(spent) < self.quorum:
            self.phase = "closed"
            return Fail(
                f"round {self.round} cannot get {self.quorum} good updates: those of "
                f"{_some(spent)} were rejected {ATTEMPTS_PER_ROUND} times "
                f"({self.rejected[spent[0]]})"
            )
        return None

    def _ask(self, names: list[str], now: float) -> None:
        for name in names:
            self.rejected.pop(name, None)
            self.members[name].asked_at = self.members[name].active_at = now
        self.asked.update(names)
        self.awaited.update(names)

    def _ranked(self, names: list[str]) -> list[str]:
        if self.round == 0:
            return names
        prefix = f"{self.settings.seed}/{self.round}/"
        return sorted(names, key=lambda name: xxhash.xxh3_64_intdigest((prefix + name).encode()))

    def _slowest_substitute(self) -> float:
        """Until somebody reports, a deadline helps only if a client that was not asked can."""
        spare = [m.seconds for n, m in self.members.items() if m.expected and n not in self.asked]
        if spare and self.round == 0:
            return 0.0  # Handing over weights takes no training.
        return max(spare, default=0.0) or float("inf")

    def _patience(self, member: Member, others: float) -> float:
        if self.settings.round_timeout:
            return self.settings.round_timeout
        by_others = DEADLINE_TIMES_OTHERS * others
        return max(DEADLINE_FLOOR_SECONDS, by_others, DEADLINE_TIMES_OWN * member.seconds)


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 5} more" if len(ordered) > 5 else ""
    return ", ".join(ordered[:5]) + more
