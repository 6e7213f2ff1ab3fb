"""What a run is waiting for, in words for the operator."""

from localsgd_common.text import some
from localsgd_server.run.phases import STEPS, TASKS, Phase
from localsgd_server.run.round import RoundMachine


def reason_of(machine: RoundMachine) -> str:
    phase, round, lacking = machine.phase, machine.round, machine.lacking
    if phase is Phase.GATHERING:
        joined = len(machine.roster.connected())
        reason = f"waiting for clients: {joined} of {machine.needed} have joined"
        return f"{reason}; the run requires {some(lacking)}" if lacking else reason
    if lacking:
        return f"round {round} requires {some(lacking)}, and is waiting"
    if phase in STEPS and machine.is_short:
        return (
            f"the secure sum of round {round} needs {machine.quorum} sites to unmask it and has "
            f"{len(machine.answered)}: waiting for {some(machine.asked - machine.answered)}; if "
            f"their shares are lost for good, `localsgd rollback --round {round - 1}` gives it up"
        )
    if machine.is_short:
        absent = {name for name, site in machine.roster.sites.items() if not site.expected}
        return (
            f"round {round} needs {machine.quorum} updates and has {len(machine.answered)}: "
            f"waiting for {some(absent.union(machine.rejected)) or 'more clients'}"
        )
    if objections := machine.objections:
        name = min(objections)
        waiting = f"waiting for {some(objections)}; {name}: {objections[name]}"
        return f"the secure sum of round {round} is {waiting}"
    if phase in STEPS and machine.awaited:
        what = f"{STEPS[phase]} from {some(machine.awaited)}"
        return f"the secure sum of round {round}: waiting for {what}"
    if phase not in TASKS or not machine.awaited:
        return "saving the model"
    tasks = {
        Phase.FIRST_UPLOAD: "initial weights",
        Phase.TRAINING: f"round {round}",
        Phase.EVALUATION: f"the evaluation of round {round - 1}",
        Phase.FINAL_EVALUATION: "the final model",
    }
    return f"{tasks[phase]}: waiting for {some(machine.awaited)}"
