"""Whether a hub's open run can still finish. One that cannot must not hold up the queue."""

from collections.abc import Collection, Mapping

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
    if not gone or machine.ending or not machine.stalled or machine.out_of_budget:
        return None
    needed = machine.needed if machine.phase is Phase.GATHERING else machine.quorum
    able = set(machine.asked if machine.is_summing else sites) - gone | machine.answered
    if len(able) >= needed and machine.lacking.isdisjoint(gone):
        return None
    reasons = [f"{name} {out[name]}" for name in sorted(gone)[:5]]
    return "; ".join([f"it cannot go on without {'them' if reasons[1:] else min(gone)}", *reasons])
