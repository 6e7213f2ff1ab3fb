"""The algorithms, each a choice of parts: a client's correction and the coordinator's optimizer.

Below, x is the global model, Δ_m is client m's change over a round, and Δ is their weighted mean.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from localsgd_common.settings.needs import Need

OuterName = Literal["none", "momentum", "nesterov", "adam", "yogi"]


@dataclass(frozen=True)
class Algorithm:
    correction: str = "none"
    """What sites add to each gradient: the `name` of a `Correction` in `update/`."""
    lean: bool = False
    """Control variates follow from the model where they can, at no extra traffic."""
    normalise: bool = False
    """Divide each Δ_m by the client's own steps, so that a fast client pulls no harder."""
    outer: OuterName = "none"
    """The optimizer whose gradient is −Δ. `none` is x += outer_lr · Δ."""
    outer_lr: float = 1.0
    outer_momentum: float = 0.9
    tuned: bool = False
    """The tuner sets the correction's strength and the outer momentum, whose steps are whitened."""
    needs: Collection[Need] = ()
    """A setting that takes one of these away is refused."""


ALGORITHMS = {
    # x += Δ. Khaled, Mishchenko and Richtárik, arXiv 1909.04746.
    "local-sgd": Algorithm(),
    # gradient += μ(y − x). Li et al., arXiv 1812.06127.
    "fedprox": Algorithm(correction="proximal"),
    # gradient −= h_m, then h_m += (Δ − Δ_m)/(γH). Mishchenko et al., arXiv 2202.09357.
    "scaffnew": Algorithm(correction="control", lean=True, needs=[Need.PLAIN_MEAN]),
    # gradient += c − c_m, then c_m = the mean raw gradient. Karimireddy et al., arXiv 1910.06378.
    "scaffold": Algorithm(correction="control", needs=[Need.PLAIN_MEAN]),
    # x += τ · mean(Δ_m/τ_m), where τ is the mean of the τ_m. Wang et al., arXiv 2007.07481.
    "fednova": Algorithm(normalise=True),
    # v = βv + Δ, then x += v. Hsu, Qi and Brown, arXiv 1909.06335.
    "fedavgm": Algorithm(outer="momentum"),
    # x += η·m/(√v + τ). Reddi et al., arXiv 2003.00295.
    "fedadam": Algorithm(outer="adam", outer_lr=0.01),
    "fedyogi": Algorithm(outer="yogi", outer_lr=0.01),
    # v = βv + Δ, then x += η(Δ + βv). Douillard et al., arXiv 2311.08105.
    "diloco": Algorithm(outer="nesterov", outer_lr=0.7),
    # Without a plain mean it runs uncorrected.
    "auto": Algorithm(
        correction="control", outer="nesterov", tuned=True, needs=[Need.OUTER_OPTIMIZER]
    ),
}
