"""BatchNorm networks on five sites with unlike data, beside an i.i.d. split of the same rows."""

import copy
import statistics
from functools import cache, partial

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import fashion_data
from localsgd.simulation import Problem
from simulation_cache import Runs, arguments
from tables import print_header, print_row

SEEDS, SITES = (0, 1, 2), 5


def sgd(rate):
    return lambda model: torch.optim.SGD(model.parameters(), rate, momentum=0.9)


def adamw(rate):
    return lambda model: torch.optim.AdamW(model.parameters(), rate, fused=True)


@cache
def digits():
    """scikit-learn's digits, of which 500 are held out."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images = ((images - images.mean()) / images.std()).float().view(-1, 1, 8, 8)[order]
    return images[:-500], labels[order][:-500], images[-500:], labels[order][-500:]


@cache
def fashion(side):
    """The first 8,000 images, and 1,000 test images: halved to 14 × 14, or padded to 32 × 32."""

    def resize(rows):
        images = rows.view(-1, 1, 28, 28)
        if side == 14:
            return functional.avg_pool2d(images, 2)
        return functional.pad(images, [2] * 4).expand(-1, 3, -1, -1)

    images, labels, test, answers = fashion_data.load()
    return resize(images[:8000]), labels[:8000], resize(test[:1000]), answers[:1000]


def cnn(features):
    layers = []
    for inputs, outputs, stride in (1, 16, 1), (16, 32, 2), (32, 32, 2):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 10))


def mlp():
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(196, 64), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)),
    )


@cache
def _backbone():
    from transformers import ResNetModel

    whole = ResNetModel.from_pretrained("microsoft/resnet-50")
    return nn.Sequential(whole.embedder, *whole.encoder.stages[:2])


def resnet():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(copy.deepcopy(_backbone()), *head)
    # On a CPU this layout saves a third of the time.
    model.register_forward_pre_hook(lambda _, x: x[0].to(memory_format=torch.channels_last))
    return model


def problem(data, model, optimizer, batch_size, skew, iid):
    """Each site holds two classes; or else sees its images at its own brightness and contrast."""
    images, labels, test, answers = data()
    sites = labels // 2
    if skew == "features":
        sites = torch.arange(len(labels)) % SITES
        images, test = (_as_scanned(each) for each in (images, test))
    if iid:
        sites = sites[torch.randperm(len(sites), generator=torch.Generator().manual_seed(0))]

    def evaluate(trained):
        outputs = torch.cat([trained(batch) for batch in test.split(50)])
        return {"accuracy": 100 * (outputs.argmax(1) == answers).double().mean()}

    return Problem(
        model=model,
        loss=functional.cross_entropy,
        optimizer=optimizer,
        clients=[(images[sites == site], labels[sites == site]) for site in range(SITES)],
        batch_size=batch_size,
        evaluate=evaluate,
    )


def _as_scanned(images):
    site = (torch.arange(len(images)) % SITES - SITES // 2).view(-1, 1, 1, 1)
    return images * 1.5**site + site / 2


def cases():
    """Each is a problem, short of `iid`, and its settings."""
    small, long = partial(fashion, 14), {"local_steps": 20, "rounds": 40}
    found = {
        f"Digits, CNN, SGD {rate}": (digits, partial(cnn, 128), sgd(rate), 32, "labels")
        for rate in (0.02, 0.005, 0.08)
    }
    found["Fashion, CNN, SGD 0.02"] = small, partial(cnn, 512), sgd(0.02), 32, "labels"
    found["Fashion, MLP, AdamW 0.001"] = small, mlp, adamw(1e-3), 32, "labels"
    found["Fashion by scanner, MLP, SGD 0.02"] = small, mlp, sgd(0.02), 32, "features"
    pretrained = partial(problem, partial(fashion, 32), resnet, adamw(3e-4), 16, "labels")
    return {name: (partial(problem, *parts), long) for name, parts in found.items()} | {
        "Fashion, pretrained ResNet, AdamW 0.0003": (pretrained, {"local_steps": 10, "rounds": 20})
    }


def worst_fall(scores):
    """Return the furthest that a score lies below the best before it, after the first fifth."""
    return max(max(scores[: at + 1]) - scores[at] for at in range(len(scores) // 5, len(scores)))


def main():
    torch.set_flush_denormal(True)  # A site that fits its rows has tiny gradients, which are slow.
    options = arguments(__doc__, data=False, rivals=True)
    runs = Runs(options)
    columns = {
        "I.i.d., `local-sgd`": (True, "local-sgd"),
        "I.i.d., `auto`": (True, "auto"),
        "Skewed, `local-sgd`": (False, "local-sgd"),
        "Skewed, `auto`": (False, "auto"),
    }
    if options.only_auto:
        columns = {label: column for label, column in columns.items() if "auto" in column}
    print_header("Problem", *columns, "Its worst fall")
    for name, (make, settings) in cases().items():
        cells = []
        for iid, algorithm in columns.values():
            # Only the last column's falls are shown, so the others need only their last round.
            every = int(algorithm == "auto" and not iid)
            given = settings | {"algorithm": algorithm, "evaluate_every": every}
            curves = [
                runs.curve(f"{name} {iid}", partial(make, iid), seed=seed, **given)
                for seed in SEEDS
            ]
            scores = [[point["accuracy"] for point in curve] or [0.0] for curve in curves]
            cells.append(statistics.median(each[-1] for each in scores))
        cells.append(statistics.median(map(worst_fall, scores)))
        print_row(name, *(f"{cell:.1f}" for cell in cells))


if __name__ == "__main__":
    main()
