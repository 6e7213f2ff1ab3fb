"""The experiments of the talk "Local SGD for non-i.i.d. data" (Mishchenko, Khaled, Richtárik).

They run L2-regularised logistic regression on equal shards of the rows in their file's order.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from localsgd.plots import Panel, draw
from localsgd.simulation.problem import Problem
from localsgd.simulation.report import Row, curve, simulate_with_progress, write_csv, writing_to
from localsgd.simulation.result import Result
from localsgd.simulation.splits import split_rows
from localsgd_client.nocode.source import Source
from localsgd_common.errors import DataError

PERIODS = (1, 2, 4, 8, 16, 32)
ROUND_COSTS = (1, 30, 1000)
TARGET_GAPS = (1e-2, 1e-3, 1e-4)
SMALLEST_GAP = 1e-8
MAX_FEATURES = 5000  # Newton's method holds their square.


@dataclass(frozen=True)
class Logistic:
    """f(x) = mean log(1 + exp(−y·aᵀx)) + (λ/2)‖x‖², with λ = L/n and no intercept."""

    inputs: Tensor
    signs: Tensor
    clients: int
    smoothness: float
    """L, of the loss without its penalty."""
    optimum: Tensor

    @classmethod
    def from_source(cls, source: Source, clients: int) -> Self:
        if source.labels is None or not source.sparse or len(source.labels.labels.keys) != 2:
            raise DataError(f"{source.origin} is not a LIBSVM file with two classes")
        columns = [column.numbers for column in source.columns.values()]
        signs = np.where(source.labels.labels.codes == 0, 1.0, -1.0)
        return cls.solve(torch.tensor(np.stack(columns, axis=1)), torch.tensor(signs), clients)

    @classmethod
    def solve(cls, inputs: Tensor, signs: Tensor, clients: int) -> Self:
        """Find the optimum by Newton's method."""
        rows, width = inputs.shape
        if width > MAX_FEATURES:
            raise DataError(f"the data has {width:,} features; the limit is {MAX_FEATURES:,}")
        smoothness = float(torch.linalg.eigvalsh(inputs.T @ inputs / rows)[-1]) / 4
        x, penalty = inputs.new_zeros(width), smoothness / rows
        for _ in range(100):
            wrong = torch.sigmoid(-signs * (inputs @ x))
            gradient = penalty * x - inputs.T @ (signs * wrong) / rows
            if gradient.norm() < 1e-13 * smoothness**0.5:
                return cls(inputs, signs, clients, smoothness, x)
            hessian = (inputs.T * (wrong * (1 - wrong))) @ inputs / rows
            hessian.diagonal().add_(penalty)
            x = x - torch.linalg.solve(hessian, gradient)
        raise DataError("Newton's method finds no optimum for this data")

    @property
    def penalty(self) -> float:
        return self.smoothness / len(self.signs)

    def value(self, x: Tensor) -> float:
        loss = -functional.logsigmoid(self.signs * (self.inputs @ x)).mean()
        return float(loss + self.penalty / 2 * x.dot(x))

    def problem(self, rate: float | None = None) -> Problem:
        """Return Local GD from zero, by default at γ = 1/L. Its metric `gap` is f − f*."""
        best = self.value(self.optimum)

        def model() -> nn.Module:
            layer = nn.Linear(len(self.optimum), 1, bias=False, dtype=torch.float64)
            nn.init.zeros_(layer.weight)
            return layer

        return Problem(
            model=model,
            loss=functional.binary_cross_entropy_with_logits,
            optimizer=lambda model: torch.optim.SGD(
                model.parameters(), rate or 1 / self.smoothness, weight_decay=self.penalty
            ),
            clients=[
                (self.inputs[rows], (self.signs[rows, None] + 1) / 2)
                for rows in split_rows(self.signs.numpy(), self.clients, "order")
            ],
            batch_size=None,
            evaluate=lambda model: {"gap": self.value(model.get_parameter("weight")[0]) - best},
        )


def reproduce(task: Logistic, steps: int, folder: Path) -> list[Row]:
    """Run each H for `steps` steps, write the plots, and return the table."""

    def run(label: str, problem: Problem, period: int, algorithm: str = "local-sgd") -> Result:
        # Noise hides the small gaps that take most steps to reach.
        rounds = max(1, steps // period // (4 if problem.batch_size else 1))
        return simulate_with_progress(
            label,
            problem,
            algorithm=algorithm,
            local_steps=period,
            rounds=rounds,
            evaluate_every=max(1, rounds // 1000),
            stop_at=SMALLEST_GAP,
        )

    exact = task.problem()
    noisy = replace(exact, batch_size=1)
    descent = {f"H = {h}": run(f"Local GD, H = {h}", exact, h) for h in PERIODS}
    descent["scaffnew, H = 300"] = run("scaffnew, H = 300", exact, 300, "scaffnew")
    descent["auto, H = 300"] = run("auto, H = 300", exact, 300, "auto")
    stochastic = {f"H = {h}": run(f"Local SGD, H = {h}", noisy, h) for h in PERIODS}
    rows: list[Row] = [
        {"run": label, "last gap": result.metrics.get("gap")}
        | {f"rounds to {gap:g}": _rounds_to(result, gap) for gap in (*TARGET_GAPS, 1e-6)}
        for label, result in descent.items()
    ]
    with writing_to(folder):
        write_csv(folder / "local-gd.csv", rows)
        draw(folder / "gap-rounds.png", [_against_rounds(descent, "Local GD")])
        draw(folder / "gap-time.png", [_against_time(descent, cost) for cost in ROUND_COSTS])
        draw(folder / "time-to-gap.png", [_against_cost(descent, gap) for gap in TARGET_GAPS])
        panels = [_against_rounds(stochastic, "Local SGD, batch 1"), _against_time(stochastic, 30)]
        draw(folder / "stochastic.png", panels)
    return rows


def _rounds_to(result: Result, gap: float) -> int | None:
    return point.record.round if (point := result.first("gap", gap)) else None


def _against_rounds(results: dict[str, Result], title: str) -> Panel:
    lines = {label: curve(result, "gap", timed=False) for label, result in results.items()}
    return Panel("round", "f − f*", lines, title, log_x=True, log_y=True)


def _against_time(results: dict[str, Result], cost: float) -> Panel:
    lines = {}
    for label, result in results.items():
        rounds, gaps = curve(result, "gap", timed=False)
        lines[label] = [each * (int(result.settings.local_steps) + cost) for each in rounds], gaps
    title = f"a round costs {cost:,} step{'s' * (cost != 1)}"
    return Panel("time in steps", "f − f*", lines, title, log_x=True, log_y=True)


def _against_cost(results: dict[str, Result], gap: float) -> Panel:
    """A run that stalls above `gap` has no line."""
    costs, lines = np.geomspace(0.1, 1000, 41), {}
    for label, result in results.items():
        rounds = _rounds_to(result, gap) or np.nan
        lines[label] = (
            costs.tolist(),
            (rounds * (int(result.settings.local_steps) + costs)).tolist(),
        )
    title = f"to f − f* < {gap:g}"
    return Panel("cost of a round, in steps", "time in steps", lines, title, log_x=True, log_y=True)
