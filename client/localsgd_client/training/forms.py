"""The errors for loops that cannot end as their authors expect. Each shows the right form."""

from localsgd_common.errors import SettingsError

_BOTH_FORMS = """
    for x, y in run.batches(loader):    # until the run ends
        ...
or, for a loop over epochs,
    for epoch in run.epochs():          # until the run ends
        for x, y in loader:
            ...
        scheduler.step()"""


def ended_early(round: int, rounds: int) -> SettingsError:
    return SettingsError(
        f"training stopped after round {round} of {rounds}, so the model is not the final one. "
        f"Call `run.leave()` to go early on purpose, or let the run end the loop:{_BOTH_FORMS}"
    )


def reentered() -> SettingsError:
    return SettingsError(
        "a loop began again after the run had finished. `run.batches` and `run.epochs` each last "
        "for the whole run, so every step fell in the first turn of the loop around them. Write"
        + _BOTH_FORMS
    )


def passes_unseen() -> SettingsError:
    return SettingsError(
        "this run's rounds are `local_epochs` passes over the data, which this loop does not show. "
        f"Write{_BOTH_FORMS}"
    )


def endless_pass(steps: int, examples: int) -> SettingsError:
    return SettingsError(
        f"this run's rounds are `local_epochs` passes over the data, but no pass has ended in "
        f"{steps:,} steps, with `examples={examples}`. Use a loader that ends, in{_BOTH_FORMS}"
    )


def steps_unseen(turns: int, unit: str) -> SettingsError:
    return SettingsError(
        f"the optimizer that was given to `join` has not stepped in {turns:,} {unit}, so the round "
        "would never end. Make the optimizer once, before `join`, and step that one:\n"
        "    with localsgd.join(invite, model, optimizer, examples=n) as run:\n"
        "        for x, y in run.batches(loader):\n"
        "            ...\n"
        "            optimizer.step()\n"
        "To start each round afresh, give `on_model=lambda model: optimizer.state.clear()`. "
        "For SAM, give `join` the `optimizer.base_optimizer`. Of a list, the last one must step."
    )


def ran_on_after_leaving() -> SettingsError:
    return SettingsError("`run.finished` stays false after `run.leave()`; `break` out of the loop")


def schedule_stood_still() -> SettingsError:
    return SettingsError(
        "the schedule moved only after the run had finished, so every step was taken at its first "
        "rate. `run.batches` lasts for the whole run, not for one epoch. Write" + _BOTH_FORMS
    )


def scheduler_lost(kind: str, step: int) -> SettingsError:
    return SettingsError(
        f"this site has jumped to step {step:,} of the run, and where its {kind} should stand is "
        "unknown, because the loop steps it neither at every step nor once in every epoch. Put "
        "any condition into the schedule, with SequentialLR or LambdaLR, and start the site again "
        f"with a loop that always steps it:{_BOTH_FORMS}"
    )


def schedulers_not_given(kinds: list[str], step: int) -> SettingsError:
    return SettingsError(
        f"this site has jumped to step {step:,} of the run, but its {' and '.join(kinds)} have "
        "not, so its learning rate is not the run's. Give them to `join` as `scheduler=[...]`"
    )
