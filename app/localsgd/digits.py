"""scikit-learn's handwritten digits, split by label so that no site sees more than three."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SITE_LABELS = {"alice": (0, 1, 2), "bob": (3, 4, 5), "carol": (6, 7), "dave": (8, 9)}
HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class Digits:
    """Rows of 64 pixels from 0 to 16, and their labels."""

    train_pixels: NDArray[np.float32]
    train_labels: NDArray[np.int64]
    test_pixels: NDArray[np.float32]
    test_labels: NDArray[np.int64]


def pooled(labels: tuple[int, ...] = tuple(range(10))) -> Digits:
    """Return the digits with these labels. Every fifth image of the data set is held out."""
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    pixels, digits = pixels.astype(np.float32), digits.astype(np.int64)
    held_out = np.arange(len(digits)) % HELD_OUT_EVERY == 0
    train, test = np.isin(digits, labels) & ~held_out, np.isin(digits, labels) & held_out
    return Digits(pixels[train], digits[train], pixels[test], digits[test])


def sites() -> dict[str, Digits]:
    return {name: pooled(labels) for name, labels in SITE_LABELS.items()}
