"""Under `overlap`, how the sites guess the next global model, from which they step ahead.

A site's own change is the freshest sign of the next step, but with unlike data it is mostly drift.
The drift lasts from round to round, so its last change is taken off, and the last step put in its
place. The two shares of its own add up to less than 1, or the sites would swing ever further apart.
"""

from localsgd_common.settings.algorithms import Algorithm
from localsgd_protos import training_pb2 as pb


def choose_forecast(algorithm: Algorithm, *, own_outer: bool) -> pb.Forecast:
    if algorithm.tuned and not own_outer:
        return pb.Forecast(change=0.4, last_change=-0.25, last_step=0.9)
    if algorithm.outer == "none" and algorithm.outer_lr <= 1 and not own_outer:
        return pb.Forecast(change=0.35, last_change=-0.35, last_step=0.7)
    # Long outer steps swing unless the site's whole change is in the guess.
    momentum = algorithm.outer_momentum if algorithm.outer == "momentum" and not own_outer else 0
    return pb.Forecast(change=1, last_step=momentum)
