"""Whether a hub's open run can still finish, and what it lacks once it has."""

from collections.abc import Collection, Mapping

from localsgd_common.text import some
from localsgd_server.run.coordinator import Coordinator
from localsgd_server.run.phases import Phase


def dead_end(
    coordinator: Coordinator, sites: Collection[str], out: Mapping[str, str]
) -> str | None:
    """Return why it cannot, if so. `out` says why each of some sites will not be back."""
    machine, pause = coordinator.machine, coordinator.pause
    if pause and pause.blew_up:
        return pause.reason
    gone = out.keys() - set(machine.roster.connected())
    if not gone or machine.ending or not machine.stalled:
        return None
    if machine.out_of_budget and coordinator.committed:  # It ends by itself, with that model.
        return None
    needed = machine.needed if machine.phase is Phase.GATHERING else machine.quorum
    able = set(machine.asked if machine.is_summing else sites) - gone | machine.answered
    if len(able) >= needed and machine.lacking.isdisjoint(gone):
        return None
    reasons = [f"{name} {out[name]}" for name in sorted(gone)[:5]]
    return "; ".join([f"it cannot go on without {'them' if reasons[1:] else min(gone)}", *reasons])


def gaps(coordinator: Coordinator, sites: Collection[str]) -> list[str]:
    """Return what a finished run's own account leaves out, since it knows only who joined."""
    joined, scores = coordinator.machine.roster.sites, coordinator.results.scoreboard.latest
    remarks = []
    if absent := set(sites).difference(joined):
        remarks.append(f"without {some(absent)} throughout")
    if not coordinator.settings.rounds and (
        silent := set(joined).difference(scores.clients if scores else ())
    ):
        remarks.append(f"no score from {some(silent)}")
    return remarks
