"""Tune the peers' algorithms for race.py, in one process and on a model of the clock.

Each search halves and doubles its settings until no neighbour reaches the middle target sooner.
"""

import argparse
import itertools
import json
import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

import fashion_data
from systems.race_task import BATCH, SITES, batches, wide_mlp
from tables import print_header, print_row

# What a round takes on two cores: a step at every site, and the model in 8 bits down and up.
STEP_SECONDS, TRANSFER_SECONDS, OTHER_SECONDS = 0.01, 0.43, 0.2
MOST_SECONDS, STEPS_AT_ONCE = 60, 12
USUAL = {"rate": 0.05, "steps": 50}
POINTS_BELOW = (5, 3, 2)
# Each search's algorithm and first setting. Adam starts from a short round as well.
STARTS = [
    ("adam", {"rate": 0.025, "steps": 24, "outer": 0.004, "momentum": 0.6, "floor": 1e-4}),
    ("adam", {"rate": 0.05, "steps": 3, "outer": 0.002, "momentum": 0.8, "floor": 1e-4}),
    ("nesterov", {"rate": 0.025, "steps": 24, "outer": 2, "momentum": 0.8}),
    ("scaffold", {"rate": 0.05, "steps": 48}),
    ("momentum", {"rate": 0.025, "steps": 24, "outer": 2, "momentum": 0.8}),
    ("yogi", {"rate": 0.025, "steps": 24, "outer": 0.004, "momentum": 0.6, "floor": 1e-4}),
    ("fedavg", {"rate": 0.05, "steps": 24}),
    ("fedprox", {"rate": 0.05, "steps": 24, "pull": 0.1}),
]


def layers(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the first layer, with its bias as a last input, and of the second's parts."""
    width = (len(flat) - 10) // 795
    first, second, bias = flat.split([785 * width, 10 * width, 10])
    return first.view(785, width), second.view(width, 10), bias


def take_steps(weights: Tensor, images: Tensor, labels: Tensor, rate: float) -> None:
    """Take SGD steps on successive batches, in a quarter of an ordinary loop's time.

    The first layer moves once, at the end, and all its products are in bfloat16. Meanwhile the
    steps so far reach a batch through its images' products with the earlier ones.
    """
    first, second, bias = layers(weights)
    inputs, overlaps = images @ first.bfloat16(), images @ images.T
    moves = torch.empty_like(inputs)
    for done in range(0, len(images), BATCH):
        now = slice(done, done + BATCH)
        hidden = inputs[now].addmm(overlaps[now, :done], moves[:done]).relu_().float()
        errors = bias.addmm(hidden, second).softmax(1).sub_(labels[now]).mul_(-rate / BATCH)
        moves[now] = (errors @ second.T).mul_(hidden.sign())
        second.addmm_(hidden.T, errors)
        bias += errors.sum(0)
    first += images.T @ moves


def outer_step(algorithm: str, choice: dict, weights: Tensor):
    """Return a function that applies the sites' mean change to `weights`."""
    rate, momentum = choice.get("outer", 1), choice.get("momentum", 0)
    mean, square = torch.zeros(2, len(weights))
    if algorithm == "adam":
        optimizer = torch.optim.Adam([weights], rate, (momentum, 0.99), choice["floor"], fused=True)
    else:
        nesterov = algorithm == "nesterov" and momentum > 0
        optimizer = torch.optim.SGD([weights], rate, momentum, nesterov=nesterov)

    def yogi(change: Tensor) -> None:
        mean.lerp_(change, 1 - momentum)
        square.addcmul_(change**2, (square - change**2).sign_(), value=-0.01)
        weights.addcdiv_(mean, square.sqrt().add_(choice["floor"]), value=rate)

    def other(change: Tensor) -> None:
        weights.grad = -change
        optimizer.step()

    return yogi if algorithm == "yogi" else other


class Search:
    def __init__(self, cache: Path | None) -> None:
        images, self.labels, test_images, self.test_labels = fashion_data.load()
        self.images = pad(images.bfloat16(), (0, 1), value=1)
        self.test_images = pad(test_images.bfloat16(), (0, 1), value=1)
        self.cache, self.known = cache, {}
        if cache and cache.exists():
            self.known = dict(map(json.loads, cache.read_text().splitlines()))
        alike = torch.arange(len(self.labels)).chunk(SITES)
        best = max(map(self.accuracy, itertools.islice(self.rounds("fedavg", USUAL, alike), 30)))
        self.targets = [round(best - points / 100, 3) for points in POINTS_BELOW]

    def accuracy(self, weights: Tensor, rows: int | None = None) -> float:
        first, second, bias = layers(weights.bfloat16())
        scores = bias.addmm((self.test_images[:rows] @ first).relu_(), second)
        return (scores.argmax(1) == self.test_labels[:rows]).float().mean().item()

    def rounds(self, algorithm: str, choice: dict, shards: list[Tensor]):
        """Yield the global weights after each round."""
        start = [each.detach().t().flatten() for each in wide_mlp(0).parameters()]
        weights, rate, steps = torch.cat(start), choice["rate"], choice["steps"]
        apply = outer_step(algorithm, choice, weights)
        streams = [batches(rows, site, 0) for site, rows in enumerate(shards)]
        local, corrections = torch.zeros(2, SITES, len(weights))
        # A correction or pull acts between groups of steps, so the groups are then short.
        at_once = 4 if algorithm in ("scaffold", "fedprox") else STEPS_AT_ONCE
        while True:
            for own, stream, correction in zip(local, streams, corrections, strict=True):
                own.copy_(weights)
                for done in range(0, steps, at_once):
                    count = min(at_once, steps - done)
                    rows = torch.cat([next(stream) for _ in range(count)])
                    take_steps(own, self.images[rows], one_hot(self.labels[rows], 10), rate)
                    if algorithm == "scaffold":
                        own.add_(correction, alpha=count / steps)
                    if algorithm == "fedprox":
                        own.lerp_(weights, 1 - (1 - rate * choice["pull"]) ** count)
            mean = local.mean(0)
            if algorithm == "scaffold":
                corrections.add_(mean).sub_(local)
            apply(mean.sub_(weights))
            yield weights

    def outcome(self, algorithm: str, choice: dict, most: float) -> list[float]:
        """Return the seconds to the middle target, minus the best accuracy, and the rounds."""
        key, target = json.dumps([algorithm, choice]), self.targets[1]
        if key not in self.known:
            transfers = TRANSFER_SECONDS * (2 if algorithm == "scaffold" else 1)
            seconds = choice["steps"] * STEP_SECONDS + transfers + OTHER_SECONDS
            rounds = self.rounds(algorithm, choice, fashion_data.shards(self.labels, SITES))
            best = count = 0
            while best < target and (count + 1) * seconds <= min(most, MOST_SECONDS) + 1e-6:
                weights, count = next(rounds), count + 1
                if not weights.sum().isfinite():
                    break
                rough = self.accuracy(weights, 1000)
                best = max(best, self.accuracy(weights) if rough > target - 0.015 else rough)
            self.known[key] = [count * seconds if best >= target else math.inf, -best, count]
            if self.cache:
                with self.cache.open("a") as file:
                    print(json.dumps([key, self.known[key]]), file=file)
        return self.known[key]

    def tune(self, algorithm: str, choice: dict) -> tuple[dict, list[float]]:
        best = self.outcome(algorithm, choice, math.inf)
        while True:
            start = choice
            for name, factor in itertools.product([*choice, "trade"], (2, 0.5)):
                while other := neighbour(choice, name, factor):
                    if not (found := self.outcome(algorithm, other, best[0])) < best:
                        break
                    choice, best = other, found
            if choice == start:
                return choice, best


def neighbour(choice: dict, name: str, factor: float) -> dict | None:
    """Scale a setting or 1 − momentum, or trade the sites' rate against the server's."""
    if name == "trade":
        traded = {"rate": choice["rate"] / factor, "outer": choice.get("outer", 0) * factor}
        return choice | traded if "outer" in choice else None
    if name == "momentum":
        return choice | {name: max(0.0, round(1 - (1 - choice[name]) * factor, 6))}
    if name == "steps":
        return choice | {name: math.ceil(choice[name] * factor)}
    return choice | {name: choice[name] * (factor**2 if name in ("floor", "pull") else factor)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a file of finished runs to read and add to")
    args = parser.parse_args()
    search = Search(args.cache)
    print("Targets:", *search.targets)
    print_header("Algorithm", "Best settings", "Seconds", "Rounds", "Best accuracy")
    for algorithm, start in STARTS:
        choice, (seconds, minus_best, rounds) = search.tune(algorithm, start)
        print_row(algorithm, choice, f"{seconds:.1f}", rounds, f"{-minus_best:.1%}")


if __name__ == "__main__":
    main()
