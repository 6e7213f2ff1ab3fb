"""Images in an array or in files, brought to the shape that the model takes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from localsgd_client.nocode.column import Indices
from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import Shape

LONGEST_SIDE = 64
"""Larger image files are scaled down to this, which is as much as the small CNN can use."""
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_SAMPLE = 256

Pixels = NDArray[np.float32]


@dataclass(frozen=True)
class ImageArray:
    origin: str
    pixels: NDArray[Any]
    """Images, channels, height, width."""

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def load(self, shape: Shape, rows: Indices) -> Pixels:
        if shape != self.shape:
            own, wanted = ("×".join(map(str, sides)) for sides in (self.shape, shape))
            raise DataError(f"{self.origin} holds {own} images, but the model takes {wanted}")
        pixels = self.pixels[rows].astype(np.float32, order="C")
        if not np.isfinite(pixels).all():
            raise DataError(f"{self.origin} has pixels that are NaN or infinite")
        return pixels


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]

    @property
    def shape(self) -> Shape:
        """The commonest size, and colour if any image has it."""
        sizes: Counter[tuple[int, int]] = Counter()
        channels = 1
        for path in self.paths[:: len(self.paths) // _SAMPLE + 1]:
            with _open(path) as image:
                sideways = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
                sizes[image.size if sideways else (image.height, image.width)] += 1
                if Image.getmodebase(image.mode) != "L":
                    channels = 3
        height, width = sizes.most_common(1)[0][0]
        shrink = min(1, LONGEST_SIDE / max(height, width))
        return channels, max(1, round(height * shrink)), max(1, round(width * shrink))

    def load(self, shape: Shape, rows: Indices) -> Pixels:
        pixels = np.empty((len(rows), *shape), dtype=np.float32)
        for index, row in enumerate(rows):
            pixels[index] = _read(self.paths[row], shape)
        return pixels


Images = ImageArray | ImageFiles


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image {path}: {error}") from None


def _read(path: Path, shape: Shape) -> NDArray[np.uint8]:
    channels, height, width = shape
    if channels not in (1, 3):
        raise DataError(f"the model takes {channels} channels, which image files cannot give")
    with _open(path) as file:
        file.draft(None, (4 * max(height, width),) * 2)  # Large JPEGs decode faster.
        image = ImageOps.exif_transpose(file)
    # Pillow would clip deeper pixels at 255, which turns most scans white.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise DataError(f"{path} has 32-bit pixels; save it with 8 or 16 bits, or use an array")
    if image.has_transparency_data:  # What is transparent shows as white, as in a viewer.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return np.atleast_3d(np.asarray(image, dtype=np.uint8)).transpose(2, 0, 1)
