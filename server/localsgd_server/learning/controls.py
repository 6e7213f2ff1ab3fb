"""Which clients' control variates the coordinator's mean c includes."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel


class Ledger(BaseModel):
    """c is the weighted mean of the c_m of exactly these clients, unless `broken`.

    The coordinator keeps no c_m, so it cannot take one out of c. When a client drops out or loses
    its state, the next round rebuilds c from those who take part.
    """

    entries: dict[str, tuple[float, int]] = {}
    """Each client's weight, and the round that its c_m comes from."""
    broken: bool = False

    def control_round(self, name: str) -> int | None:
        return self.entries[name][1] if name in self.entries else None

    def record(self, round: int, weights: Mapping[str, float]) -> tuple[float, float]:
        """Enter a round's clients. Return the total weight before, and that of the newcomers."""
        before = sum(weight for weight, _ in self.entries.values())
        added = 0.0
        for name, weight in weights.items():
            if name not in self.entries:
                added += weight
            elif self.entries[name][0] != weight:
                self.broken = True
            self.entries[name] = (weight, round)
        return before, added

    def audit(self, roster: Iterable[str], absent: Iterable[str]) -> None:
        """Note whether c includes someone who no longer contributes."""
        if self.entries.keys() - (set(roster) - set(absent)):
            self.broken = True
