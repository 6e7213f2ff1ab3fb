"""The round state machine under random joins, drops, repeats, delays and restarts."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from localsgd_common.settings import Settings
from localsgd_server.run.round import Ask, Begin, Close, Fail, Rounds

NAMES = "abcde"
names = st.sampled_from(NAMES)


class Run(RuleBasedStateMachine):
    """Drives `Rounds` as the coordinator does, and keeps its own account of what may happen."""

    @initialize(
        clients=st.integers(1, 4),
        sample=st.none() | st.integers(1, 4),
        quorum=st.none() | st.integers(1, 4),
        timeout=st.sampled_from([None, 10.0]),
        seed=st.integers(0, 3),
    )
    def start(self, clients, sample, quorum, timeout, seed):
        sample = sample and min(sample, clients)
        quorum = quorum and min(quorum, sample or clients)
        self.settings = Settings(
            clients=clients, clients_per_round=sample, min_clients=quorum, round_timeout=timeout,
            seed=seed,
        )  # fmt: skip
        self.now, self.rounds = 0.0, Rounds(self.settings)
        self.online, self.instances = set(), Counter()
        self.committed, self.saved = [], None
        self.asked, self.accepted = set(), Counter()
        for name in NAMES[:clients]:
            self.join(name, False, False)

    def open(self):
        self.asked = set(self.rounds.open(len(self.committed), self.now))
        self.accepted = Counter()
        return self.asked

    def settle(self):
        while decision := self.rounds.decide(self.now):
            match decision:
                case Begin():
                    assert len(self.online) >= self.settings.clients
                    self.open()
                case Ask(asked):
                    assert set(asked) <= self.online and not set(asked) & set(self.accepted)
                    self.asked.update(asked)
                case Close():
                    self.commit(decision)
                case Fail():
                    self.restart_coordinator()

    def commit(self, close):
        assert self.rounds.round == len(self.committed)
        assert close.counted == sorted(self.accepted.elements())
        assert len(close.counted) >= (self.settings.quorum if self.committed else 1)
        assert sorted([*close.counted, *close.missing, *close.rejected]) == sorted(self.asked)
        # A connected client is left out only for missing a deadline or being on an old round.
        assert all(self.rounds.members[name].late for name in self.online & set(close.missing))
        self.committed.append(close)
        self.saved = self.rounds.roster(), set(self.open())

    @rule(name=names, restarted=st.booleans(), behind=st.booleans())
    def join(self, name, restarted, behind):
        self.instances[name] += restarted
        self.online.add(name)
        self.rounds.join(name, self.now, instance=self.instances[name], behind=behind)
        self.settle()

    @rule(name=names, on_purpose=st.booleans())
    def go(self, name, on_purpose):
        if name in self.online:
            self.online.remove(name)
            self.rounds.leave(name) if on_purpose else self.rounds.lose(name, self.now)
            self.settle()

    @rule(senders=st.lists(names, min_size=1, max_size=8))
    def report(self, senders):
        """Asked or not, and any number of times."""
        for name in senders:
            if name in self.online:
                if self.rounds.report(name, self.now):
                    assert name in self.asked
                    self.accepted[name] += 1
                else:
                    self.rounds.caught_up(name, self.now)
                self.settle()

    @rule(name=names, times=st.integers(1, 3))
    def send_bad_updates(self, name, times):
        for _ in range(times):
            if name in self.online:
                self.rounds.reject(name, "bad", self.now)
                self.settle()

    @rule(seconds=st.sampled_from([0.1, 3, 6, 20, 100, 5000]))
    def wait(self, seconds):
        self.now += seconds
        self.rounds.expire(self.now)
        if seconds >= 15:
            assert self.rounds.awaited <= self.online
        self.settle()

    @rule()
    def restart_coordinator(self):
        self.rounds, self.online = Rounds(self.settings), set()
        self.accepted = Counter()
        if self.saved:
            roster, asked = self.saved
            self.rounds.expect(roster, self.now)
            assert self.open() == asked

    @rule()
    def heal(self):
        """Whatever went before, a run whose clients all come back and behave goes on."""
        before = len(self.committed)
        for _ in range(4):
            for name in NAMES:
                if name not in self.online:
                    self.join(name, False, False)
            self.report(NAMES)
        assert len(self.committed) > before

    @invariant()
    def an_update_counts_at_most_once(self):
        assert max(self.accepted.values(), default=1) == 1

    @invariant()
    def the_round_counter_never_goes_back(self):
        assert self.rounds.round == len(self.committed)

    @invariant()
    def it_waits_only_for_a_reason_that_it_gives(self):
        rounds = self.rounds
        assert rounds.awaited or rounds.stalled
        assert all(rounds.owes(name) for name in rounds.awaited)
        assert rounds.stalled or all(name in rounds.reason for name in rounds.awaited)


TestRun = Run.TestCase
TestRun.settings = settings(
    max_examples=150, stateful_step_count=60, derandomize=True, deadline=None, database=None
)


def opened(names="abc", **given):
    rounds = Rounds(Settings(clients=len(names), **given))
    for name in names:
        rounds.join(name, 0)
    rounds.open(1, 0)
    return rounds


def closed_by(rounds, now):
    rounds.expire(now)
    return rounds.decide(now)


def test_a_killed_client_costs_five_seconds_once():
    rounds = opened()
    rounds.report("a", 1), rounds.report("b", 1), rounds.lose("c", 1)
    assert closed_by(rounds, 5.9) is None
    assert closed_by(rounds, 6) == Close(["a", "b"], ["c"], {})
    assert rounds.open(2, 6) == ["a", "b"]


def test_a_client_in_a_crash_loop_gets_one_grace_but_one_on_a_bad_line_gets_many():
    rounds = opened()
    rounds.report("a", 1), rounds.report("b", 1)
    for now in range(2, 40, 4):
        rounds.lose("c", now)
        assert closed_by(rounds, now + 3) is None
        rounds.join("c", now + 3, instance=1 if now == 38 else 0)
    rounds.lose("c", 42)
    assert closed_by(rounds, 42).missing == ["c"]


def test_the_default_deadline_comes_from_the_others_and_learns_a_slow_client():
    rounds = opened()
    assert closed_by(rounds, 3000) is None
    rounds.report("a", 3000), rounds.report("b", 3600)
    assert closed_by(rounds, 35_000) is None
    assert closed_by(rounds, 36_001).missing == ["c"]
    assert rounds.open(2, 36_001) == ["a", "b"]

    rounds.caught_up("c", 50_000)
    assert rounds.open(3, 50_000) == ["a", "b", "c"]
    rounds.report("a", 50_001), rounds.report("b", 50_001)
    assert closed_by(rounds, 110_000) is None


def test_reconnecting_resets_no_deadline_but_a_moving_transfer_does():
    rounds = opened(round_timeout=10)
    rounds.report("a", 1), rounds.report("b", 1)
    for now in range(9, 100, 9):
        assert closed_by(rounds, now) is None
        rounds.moved("c", now)
    rounds.lose("c", 105), rounds.join("c", 106)
    assert closed_by(rounds, 110).missing == ["c"]


def test_updates_resent_after_a_restart_do_not_hurry_a_client_that_is_still_working():
    rounds = Rounds(Settings(clients=3))
    rounds.expect("abc", 0)
    rounds.open(1, 0)
    for name in "abc":
        rounds.join(name, 1)
    rounds.report("a", 1, worked=600), rounds.report("b", 1, worked=600)
    assert closed_by(rounds, 900) is None


def test_a_stuck_client_is_replaced_when_it_alone_was_asked():
    rounds = opened()
    for name in "abc":
        rounds.report(name, 30)
    rounds.settings = Settings(clients=3, clients_per_round=1)
    (stuck,) = rounds.open(2, 30)
    assert closed_by(rounds, 300) is None
    assert closed_by(rounds, 331).names != [stuck]


def test_sampling_is_seeded_and_fair():
    def samples(seed):
        rounds = opened("abcdefgh", clients_per_round=2, seed=seed)
        return [rounds.open(round, 0) for round in range(1, 2001)]

    assert samples(1) == samples(1) != samples(2)
    counts = Counter(name for sample in samples(1) for name in sample)
    assert len(counts) == 8 and all(420 < count < 580 for count in counts.values())
