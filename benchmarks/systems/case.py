"""What a benchmark tells its processes, and what they report back. Standard library only."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Self

_CASE, _FOLDER = "BENCHMARK_CASE", "BENCHMARK_FOLDER"


@dataclasses.dataclass(frozen=True)
class Case:
    clients: int
    megabytes: float
    """The model's size in float32, where 1 MB is 10**6 bytes."""
    tensors: int
    rounds: int
    dtype: str = "float32"
    matrices: bool = False
    """Whether the tensors are matrices, or vectors."""
    gradients: bool = False
    """Step with SGD on constant gradients, which corrections need, not by adding a constant."""
    exact: bool = True
    """Whether the result must be that of plain, lossless averaging."""

    def __str__(self) -> str:
        return f"{self.clients} × {self.megabytes:g} MB"

    def environment(self, folder: Path) -> dict[str, str]:
        return {_CASE: json.dumps(dataclasses.asdict(self)), _FOLDER: str(folder)}

    @classmethod
    def current(cls) -> Self:
        """Return the case that this process was started for."""
        return cls(**json.loads(os.environ[_CASE]))


def report(name: str, **values: Any) -> None:
    """Leave `values` for the benchmark, in a file that appears whole."""
    partial = Path(os.environ[_FOLDER], f"{name}.partial")
    partial.write_text(json.dumps(values))
    partial.replace(partial.with_suffix(".report"))
