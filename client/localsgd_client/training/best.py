"""A site's own copy of the best global model."""

from typing import Any, TypedDict

from torch import Tensor

from localsgd_client.training.local_state import Values


class Copy(TypedDict):
    """A global model's bytes, with the private tensors that went with it."""

    round: int
    data: Tensor
    private: Values


class BestModel:
    """A model's score is known only when the next one arrives, so the latest is held too."""

    def __init__(self) -> None:
        self._copies: list[Copy] = []

    def see(self, latest: Copy, best_round: int | None, went_back: bool) -> None:
        # After a rollback, round numbers are used again for other models.
        usable = self._copies[:-1] if went_back else self._copies
        best = [each for each in usable if each["round"] == best_round != latest["round"]]
        self._copies = [*best, latest]

    def find(self, round: int | None) -> Copy | None:
        return next((each for each in self._copies if each["round"] == round), None)

    def state(self) -> dict[str, Any]:
        return {"best": self._copies}

    def restore(self, state: dict[str, Any]) -> None:
        self._copies = state.get("best", [])
