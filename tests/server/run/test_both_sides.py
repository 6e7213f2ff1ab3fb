"""The coordinator and its sites together, in any order of events and under any series of faults.

Whatever happens:
- a site takes a model only once that very model is on the coordinator's disk;
- a round averages sound updates that were made for it from the model before it, each once;
- the coordinator's control variate is the mean of those of the sites that it includes;
- each round and evaluation names the sites that it lacks;
- neither side finds that the other has broken the protocol, and no task raises;
- once the faults stop the run finishes, and every site ends with the final model.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localsgd_client.connection.phases import StreamPhase, WorkPhase
from localsgd_client.connection.protocol import SiteProtocol
from localsgd_common.model import framing
from localsgd_server.run import coordinator
from localsgd_server.run.phases import STEPS, Phase
from localsgd_server.run.round import RoundMachine
from support.stepped_world import World, after_each_call

NAMES = ("alice", "bob", "carol")
FIXED_SETTINGS = {"clients": 3, "evaluate_every": 1, "grace": 1, "round_timeout": 3}
SETTINGS = st.fixed_dictionaries(
    {"rounds": st.integers(1, 6)},
    optional={
        "algorithm": st.sampled_from(["scaffold", "scaffnew", "auto"]),
        "compression": st.just("int8"),
        "clients_per_round": st.just(2),
        "required": st.just(["bob"]),
        "spool_mb": st.just(0),
    },
)


class Fault(NamedTuple):
    after_moves: int
    kind: str
    """The name of a method of `World`."""
    site: str
    seconds: float


KINDS = [
    *("cut", "cut_unnoticed", "hold_uplink", "hold_downlink", "garble_up", "garble_down"),
    *("stall", "kill_site", "leave", "revoke", "send_nan", "send_wild", "blow_up"),
    *("kill_coordinator", "fill_disk", "roll_back", "extend", "change_steps", "pause", "stop"),
]
FAULTS = st.builds(
    Fault,
    st.integers(0, 120),
    st.sampled_from(KINDS),
    st.sampled_from(NAMES),
    st.sampled_from([0.0, 0.3, 2.0, 5.0, 20.0]),  # Around the grace, the deadline and a resume's.
)


class PlainWorld(World):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.counted, self.controls = [], {}

    def check_round(self, saved, state):
        round, clients = saved.round, state["record"].clients
        counted = [self.updates[int(client.metrics["update"])] for client in clients]
        names = [update.name for update in counted]
        assert names == sorted({client.name for client in clients})
        assert len(names) >= 2 and set(names) >= set(self.settings.get("required", ()))
        for update in counted:
            assert update.is_sound and update.start.plan.round == round
            assert update.start.version == self.last_of_round[round - 1].version
        if "clients_per_round" not in self.settings:
            assert state["attendance"].absent.keys() == set(NAMES).difference(names)
        self.counted += counted
        self.controls |= {(update.name, round): update.control for update in counted}
        if self.settings.get("algorithm") == "auto":
            self.check_exact_mean(state["memory"].controls, state["controls"])
            return
        self.check_corrections(counted)
        mean = torch.stack([update.weights for update in counted]).mean(0)
        tolerance = 2e-3 if "compression" in self.settings else 1e-6
        assert (saved.weights - mean).abs().max() < tolerance

    def check_exact_mean(self, account, mean):
        """Whatever the narrow changes have lost, the master copy of c has not."""
        if account.members and not account.broken:
            own = [self.controls[name, last] for name, (_, last) in account.members.items() if last]
            assert (sum(own) / len(account.members) - mean).abs().max() < 1e-5

    def check_corrections(self, counted):
        """SCAFFOLD's c is the mean of the sites' c_m, unless a site or a plan says otherwise."""
        unsure = any(u.report.control_lost or u.start.plan.rebuild_controls for u in counted)
        shifts = [update.shift for update in counted if update.start.HasField("control_round")]
        if "algorithm" in self.settings and len(shifts) == len(NAMES) and not unsure:
            assert sum(shifts).abs().max() < (0.2 if "compression" in self.settings else 1e-3)

    def on_rejection(self, rejected):
        assert not rejected.reason.startswith(("truncated", "oversized"))
        for update in self.updates:
            if update.report.upload_id == rejected.upload_id:
                update.rejection = rejected.reason

    def check_the_end(self):
        assert [update.rejection for update in self.counted if update.rejection] == []
        super().check_the_end()
        for evaluation in self.coordinator.folder.history.evaluations():
            first = self.last_of_round[evaluation.round].weights[0].item()
            assert {each["first_weight"] for each in evaluation.clients.values()} == {first}
            assert {*evaluation.clients, *evaluation.absent} == set(NAMES)


def play(settings, is_large, seed, faults):
    """Play one run to its end, and return the phases that either side has been in."""
    phases = set()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        world = PlainWorld(Path(folder, "run"), NAMES, FIXED_SETTINGS | settings, seed, patch)
        patch.setattr(framing, "CHUNK_BYTES", 512 if "compression" in settings else 1024)
        if is_large:  # Learning and writing then take a while, during which sites carry on.
            patch.setattr(coordinator, "THREAD_ABOVE_BYTES", 0)
        after_each_call(patch, RoundMachine, "__init__", lambda it, _: phases.add(it.phase))
        after_each_call(patch, RoundMachine, "_move", lambda it, _: phases.add(it.phase))
        after_each_call(patch, SiteProtocol, "_move_stream", lambda it, _: phases.add(it.stream))
        after_each_call(patch, SiteProtocol, "_move_work", lambda it, _: phases.add(it.work))
        try:
            world.play(faults)
        finally:
            world.kill_coordinator(None, 0)
    return phases


@pytest.mark.timeout(900)
@pytest.mark.parametrize("runs", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_faults_in_any_order(runs):
    reached = set()

    @settings(
        max_examples=runs,
        deadline=None,
        derandomize=True,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(SETTINGS, st.booleans(), st.integers(0, 2**32), st.lists(FAULTS, max_size=20))
    def holds(settings, is_large, seed, faults):
        reached.update(play(settings, is_large, seed, faults))

    holds()
    assert reached == {*Phase, *StreamPhase, *WorkPhase} - {*STEPS, Phase.STEP_CLOSED}


@pytest.mark.parametrize("seed", range(4))
def test_narrow_control_variates_outlast_cuts_and_kills(seed):
    kinds = ("garble_down", "cut", "kill_coordinator", "kill_site", "send_nan", "cut_unnoticed")
    faults = [Fault(150, kind, name, 0) for kind, name in zip(kinds, NAMES * 2, strict=True)]
    assert Phase.ENDED in play({"rounds": 10, "algorithm": "auto"}, seed % 2, seed, faults)


def test_a_site_that_is_killed_behind_a_dead_stream_comes_back():
    faults = [Fault(194, "cut_unnoticed", "alice", 5), Fault(0, "kill_site", "alice", 0)]
    assert Phase.ENDED in play({"rounds": 3}, False, 117, faults)
