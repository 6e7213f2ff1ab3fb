"""LIBSVM, NumPy and IDX files, and folders of images."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from localsgd_client.nocode.readers import read
from localsgd_client.nocode.source import ReadOptions
from localsgd_common.errors import DataError

PIXELS = np.arange(2 * 5 * 6, dtype=np.uint8).reshape(2, 5, 6)


def pixels_of(source):
    return source.images.load(source.images.shape, np.arange(source.rows))


def test_libsvm_columns_keep_the_file_s_indices(tmp_path):
    (tmp_path / "a9a.t.gz").write_bytes(gzip.compress(b"+1 2:0.5 7:2\r\n-1 3:1 \r\n-1\r\n"))
    source = read(tmp_path / "a9a.t.gz", ReadOptions())
    assert source.sparse
    assert source.labels.numbers.tolist() == [1, -1, -1]
    assert {name: column.numbers.tolist() for name, column in source.columns.items()} == {
        "2": [0.5, 0, 0],
        "3": [0, 1, 0],
        "7": [2, 0, 0],
    }


def test_a_table_past_the_limit_is_refused_before_it_is_made_dense(tmp_path):
    (tmp_path / "wide").write_text("".join(f"1 {index}:1\n" for index in range(1, 100_000)))
    with pytest.raises(DataError, match="99,999 columns; the limit is 20,000"):
        read(tmp_path / "wide", ReadOptions())


def test_idx_finds_its_labels(tmp_path):
    images = tmp_path / "train-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2, 5, 6) + PIXELS.tobytes()))
    labels = struct.pack(">2I2B", 0x801, 2, 7, 3)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    source = read(images, ReadOptions())
    np.testing.assert_array_equal(pixels_of(source), PIXELS[:, None])
    assert source.labels.numbers.tolist() == [7, 3]


def test_idx_is_big_endian(tmp_path):
    (tmp_path / "x.idx").write_bytes(struct.pack(">3I2f", 0xD02, 1, 2, 1.5, -2))
    columns = read(tmp_path / "x.idx", ReadOptions()).columns.values()
    assert [column.numbers[0] for column in columns] == [1.5, -2]


def test_channels_may_come_first_or_last(tmp_path):
    colour = np.stack([PIXELS, PIXELS + 1, PIXELS + 2], axis=1)
    for array in (colour, colour.transpose(0, 2, 3, 1)):
        np.savez(tmp_path / "a.npz", X=array, y=["cat", "dog"])
        source = read(tmp_path / "a.npz", ReadOptions())
        np.testing.assert_array_equal(pixels_of(source), colour)
        assert source.labels.labels.spellings == ["cat", "dog"]


def test_a_matrix_takes_labels_or_column_names(tmp_path):
    np.save(tmp_path / "x.npy", [[1, 2], [3, 4]])
    np.save(tmp_path / "y.npy", [[0], [1]])
    source = read(tmp_path / "x.npy", ReadOptions(labels=tmp_path / "y.npy"))
    assert (source.require("2").numbers.tolist(), source.labels.numbers.tolist()) == (
        [2, 4],
        [0, 1],
    )
    source = read(tmp_path / "x.npy", ReadOptions(columns=("a", "b")))
    assert source.require("a").numbers.tolist() == [1, 3]
    with pytest.raises(DataError, match="one label each"):
        read(tmp_path / "x.npy", ReadOptions(labels=tmp_path / "x.npy"))


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[{}, {}]]), allow_pickle=True)
    with pytest.raises(DataError, match="Object arrays"):
        read(tmp_path / "x.npy", ReadOptions())


def test_image_folder_as_cameras_and_scanners_fill_it(tmp_path):
    for name in ("cat", "dog/older", ".thumbnails"):
        (tmp_path / name).mkdir(parents=True)
    upright = Image.fromarray(PIXELS[1])
    upright.save(tmp_path / "cat/plain.PNG")
    upright.save(tmp_path / ".thumbnails/plain.png")
    (tmp_path / "cat/._plain.png").write_bytes(b"resource fork")
    (tmp_path / "dog/Thumbs.db").write_bytes(b"")
    Image.fromarray(PIXELS[1].astype(np.uint16) * 257).save(tmp_path / "dog/deep.png")
    exif = Image.Exif()
    exif[0x112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "dog/older/sideways.png", exif=exif)
    source = read(tmp_path, ReadOptions())
    assert source.labels.labels.positions(("cat", "dog")).tolist() == [0, 1, 1]
    np.testing.assert_array_equal(pixels_of(source), np.broadcast_to(PIXELS[1], (3, 1, 5, 6)))
    assert source.images.load((3, 4, 4), np.arange(3)).shape == (3, 3, 4, 4)

    (tmp_path / "dog/deep.png").write_bytes((tmp_path / "cat/plain.PNG").read_bytes()[:45])
    with pytest.raises(DataError, match=r"deep\.png"):
        pixels_of(source)
