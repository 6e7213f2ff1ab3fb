"""A run's account of itself when it ends: which sites its final model lacks, and why."""

from collections.abc import Collection
from dataclasses import dataclass

from localsgd_common.text import some
from localsgd_server.run.roster import Roster

# A site that is there at the end is still named if it has missed this share of the rounds.
NOTABLE_SHARE = 0.1
_EXPLAINED = 3


@dataclass(frozen=True)
class Account:
    absent: list[str]
    """Sites that the last round went without, or that never trained."""
    remarks: list[str]
    """What the reason for the ending must add. It is empty if every site saw the run through."""


def give_account(
    roster: Roster, rounds: int, untrained: Collection[str], confirmed: Collection[str]
) -> Account:
    """Sum up a run of `rounds`. No update of the `untrained` counted; the `confirmed` answered."""
    attendance, remarks = roster.attendance, []
    gone = sorted(attendance.absent)
    for name in gone[:_EXPLAINED]:
        absence = attendance.absent[name]
        remarks.append(f"without {name} since round {absence.since} ({absence.why})")
    if gone[_EXPLAINED:]:
        remarks.append(f"without {some(gone[_EXPLAINED:])}")
    if late := set(untrained).difference(gone):
        remarks.append(f"{some(late)} joined too late to train")
    absent = sorted(late.union(gone))
    often = {n: count for n, count in attendance.missed.items() if count >= NOTABLE_SHARE * rounds}
    if names := often.keys() - set(absent):
        most = max(often[name] for name in names)
        remarks.append(f"{some(names)} missed {'up to ' * (len(names) > 1)}{most} of the rounds")
    if silent := roster.sites.keys() - {*absent, *confirmed}:
        remarks.append(f"{some(silent)} did not evaluate or confirm the final model")
    return Account(absent, remarks)
