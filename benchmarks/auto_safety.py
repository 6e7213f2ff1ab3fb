"""`auto` at its defaults beside Local SGD, with the same local optimizer, on three seeds each."""

import statistics
from functools import partial

from simulation_cache import Runs, arguments
from simulation_problems import adam, adult, fashion, heart, sgd, shakespeare, small_cnn
from tables import print_header, print_row

SEEDS, ROUNDS, LOCAL_STEPS = (0, 1, 2), 30, 15


def cases(data):
    """Each is a problem and its settings."""
    return {
        "Heart disease by hospital, logistic, SGD 0.1": (partial(heart, data, sgd(0.1)), {}),
        "Adult by label, logistic, SGD 0.1": (partial(adult, data, sgd(0.1), "shards"), {}),
        "Adult i.i.d., MLP, SGD 0.3": (partial(adult, data, sgd(0.3), "iid", 32), {}),
        "Adult Dirichlet, MLP, Adam 0.003": (partial(adult, data, adam(3e-3), "dirichlet", 32), {}),
        "Shakespeare by role, MLP, SGD 1": (partial(shakespeare, data, sgd(1.0)), {}),
        "Fashion i.i.d., MLP, SGD 0.1": (partial(fashion, sgd(0.1), "iid"), {}),
        "Fashion by label, 4 of 10 sampled, MLP, SGD 0.05": (
            partial(fashion, sgd(0.05)),
            {"clients_per_round": 4},
        ),
        "Fashion by label, CNN, SGD 0.02, momentum 0.9": (
            partial(fashion, sgd(0.02, 0.9), model=small_cnn),
            {},
        ),
    }


def main():
    options = arguments(__doc__, data=True)
    runs = Runs(options)
    shared = {"rounds": ROUNDS, "local_steps": LOCAL_STEPS, "evaluate_every": 0}
    print_header("Problem", "Accuracy, `local-sgd`", "`auto`", "Loss, `local-sgd`", "`auto`")
    for name, (problem, settings) in cases(options.data).items():
        ends = [
            [
                runs.curve(name, problem, algorithm=algorithm, seed=seed, **shared, **settings)[-1]
                for seed in SEEDS
            ]
            for algorithm in ("local-sgd", "auto")
        ]
        cells = []
        for metric, scale, digits in (("accuracy", 100, 1), ("loss", 1, 3)):
            for values in ([scale * end[metric] for end in each] for each in ends):
                mean, deviation = statistics.mean(values), statistics.stdev(values)
                cells.append(f"{mean:.{digits}f} ± {deviation:.{digits}f}")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
