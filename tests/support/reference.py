"""The algorithms in NumPy, each in its paper's own terms. Nothing here imports the product."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Sites:
    """Softmax regression with an L2 penalty, on clients of different sizes and classes."""

    inputs: list[np.ndarray]
    labels: list[np.ndarray]
    classes: int = 3
    penalty: float = 0.2

    @classmethod
    def make(cls, sizes=(20, 20, 35, 50), seed=0):
        random = np.random.default_rng(seed)
        centres = random.normal(size=(3, 4))
        labels = [(m + (random.random(size) < 0.2)) % 3 for m, size in enumerate(sizes)]
        offsets = random.normal(size=(len(sizes), 4)) / 2
        inputs = [
            centres[y] + offset + random.normal(size=(len(y), 4))
            for y, offset in zip(labels, offsets, strict=True)
        ]
        return cls(inputs, labels)

    @property
    def shares(self):
        sizes = np.array([len(y) for y in self.labels])
        return sizes / sizes.sum()

    @property
    def start(self):
        return np.linspace(-0.3, 0.4, self.classes * 4).reshape(self.classes, 4)

    def gradient(self, m, x):
        odds = np.exp(self.inputs[m] @ x.T)
        errors = odds / odds.sum(1, keepdims=True) - np.eye(self.classes)[self.labels[m]]
        return errors.T @ self.inputs[m] / len(errors) + self.penalty * x

    def optimum(self, shares=None):
        x = self.start
        for _ in range(600):
            slopes = [self.gradient(m, x) for m in range(len(self.labels))]
            x = x - 0.3 * mean(self.shares if shares is None else shares, slopes)
        return x

    def descend(self, m, x, rate, steps, extra=lambda y: 0):
        for _ in range(steps):
            x = x - rate * (self.gradient(m, x) + extra(x))
        return x

    def changes(self, x, rate, steps):
        return [self.descend(m, x, rate, steps) - x for m in range(len(self.labels))]


def mean(shares, values):
    return np.tensordot(shares, np.array(values), 1)


def local_sgd(sites, p, rate, steps):
    x = sites.start
    while True:
        x = x + mean(p, sites.changes(x, rate, steps))
        yield x


def fedprox(sites, p, rate, steps, mu):
    x = sites.start
    while True:
        ends = [
            sites.descend(m, x, rate, steps, lambda y, x=x: mu * (y - x)) for m in range(len(p))
        ]
        x = mean(p, ends)
        yield x


def scaffnew(sites, p, rate, steps):
    x, h = sites.start, np.zeros((len(p), *sites.start.shape))
    while True:
        ends = np.array(
            [sites.descend(m, x, rate, steps, lambda y, s=s: -s) for m, s in enumerate(h)]
        )
        x = mean(p, ends)
        h += (x - ends) / (rate * steps)
        yield x


def scaffold(sites, p, rate, steps, momentum=0.0):
    """Option II of the paper. With `momentum`, the coordinator takes heavy-ball steps."""
    x, own, velocity = sites.start, np.zeros((len(p), *sites.start.shape)), 0
    while True:
        c = mean(p, own)
        shifts = c - own
        ends = [sites.descend(m, x, rate, steps, lambda y, s=s: s) for m, s in enumerate(shifts)]
        own = own - c + (x - np.array(ends)) / (rate * steps)
        velocity = momentum * velocity + mean(p, ends) - x
        x = x + velocity
        yield x


def fednova(sites, p, rate, steps):
    """Here `steps` has a number for each client."""
    x = sites.start
    while True:
        normalised = [(sites.descend(m, x, rate, tau) - x) / tau for m, tau in enumerate(steps)]
        x = x + (p @ steps) * mean(p, normalised)
        yield x


def fedavgm(sites, p, rate, steps):
    x, velocity = sites.start, 0
    while True:
        velocity = 0.9 * velocity + mean(p, sites.changes(x, rate, steps))
        x = x + velocity
        yield x


def diloco(sites, p, rate, steps):
    x, velocity = sites.start, 0
    while True:
        change = mean(p, sites.changes(x, rate, steps))
        velocity = 0.9 * velocity + change
        x = x + 0.7 * (change + 0.9 * velocity)
        yield x


def fedopt(sites, p, rate, steps, yogi):
    x, first, second = sites.start, 0, 1e-6
    while True:
        change = mean(p, sites.changes(x, rate, steps))
        first = 0.9 * first + 0.1 * change
        if yogi:
            second = second - 0.01 * change**2 * np.sign(second - change**2)
        else:
            second = 0.99 * second + 0.01 * change**2
        x = x + 0.01 * first / (np.sqrt(second) + 1e-3)
        yield x


def whiten(matrix, moment, floor):
    """Divide the rows by a second `moment`, which is raised by its last steep eigenvalue."""
    values = np.linalg.eigvalsh(moment)[::-1]
    raised = values[: min(16, len(matrix))][-1] + floor * np.linalg.norm(values)
    evened = matrix @ np.linalg.inv(moment + raised * np.eye(len(moment)))
    return evened * np.linalg.norm(matrix) / np.linalg.norm(evened)


def likeness(p, changes):
    count = max(2, 1 / (p @ p))
    shared = (mean(p, changes) ** 2).sum() / (p @ (changes**2).reshape(len(p), -1).sum(1))
    return max(0, (count * shared - 1) / (count - 1))


class Velocity:
    """The momentum of `auto`, which takes updates at most twice as long as the last."""

    def __init__(self):
        self.value, self.length = 0, None

    def ahead(self, change):
        """Take in a mean update, and return Nesterov's step."""
        length, kept = np.linalg.norm(change), 0
        if self.length:
            cosine = np.vdot(change, self.value) / length / np.linalg.norm(self.value)
            kept = min(0.7, (length / self.length) ** 2) * min(1, 1 + cosine)
            change = change * min(1, 2 * self.length / length)
        self.value, self.length = kept * self.value + change, np.linalg.norm(change)
        return change + 0.7 * self.value


def auto(sites, p, rate, steps, choices):
    """What the docs say `auto` does, given each round's (strength, outer rate)."""
    x, own = sites.start, np.zeros((len(p), *sites.start.shape))
    velocity, moment = Velocity(), 0
    for round, (strength, outer_rate) in enumerate(choices, 1):
        shifts = strength * (mean(p, own) - own)
        ends = [sites.descend(m, x, rate, steps, lambda y, s=s: s) for m, s in enumerate(shifts)]
        changes = np.array(ends) - x
        own = own + (0.7 if strength else 1) * (-changes / (rate * steps) - shifts - own)
        change, alike = mean(p, changes), likeness(p, changes)
        moment = 0.9 * moment + change.T @ change / (change**2).sum()
        floor = 0.002 + alike**8
        step = whiten(velocity.ahead(change), moment, floor)
        step = whiten(step.T, step @ step.T, floor + 0.02).T
        plain = alike if round == len(choices) else 0
        x = x + plain * change + (1 - plain) * outer_rate * step
        yield x


def overlapped(sites, p, rate, steps, forecasts, gain=0.0, momentum=0.0):
    """`overlap` as in the docs, with each round's (a, b, c). `gain` is for control variates."""
    x, velocity = sites.start, 0
    own = shifts = np.zeros((len(p), *x.shape))
    starts, last_changes = [x] * len(p), 0
    for a, b, c in forecasts:
        pairs = enumerate(zip(starts, shifts, strict=True))
        changes = np.array(
            [sites.descend(m, y, rate, steps, lambda _, s=s: s) - y for m, (y, s) in pairs]
        )
        # The next steps begin before this round's average, with what the sites know until then.
        shifts, starts = mean(p, own) - own, x + a * changes + b * last_changes + c * velocity
        own = own + gain * (-changes / (rate * steps) - mean(p, own))
        velocity = momentum * velocity + mean(p, changes)
        x, last_changes = x + velocity, changes
        yield x
