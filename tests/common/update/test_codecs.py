import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from localsgd_common.errors import ProtocolError
from localsgd_common.update.codecs import make_codec

PIECE = 262_144
every_codec = pytest.mark.parametrize("name", ["bf16", "int8", "int4", "top-k"])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def noise(count, dtype=torch.float32, seed=0):
    return torch.randn(count, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def encode(name, values, fill=0xAB, share=0.05):
    codec = make_codec(name, share)
    data = torch.full((codec.size(len(values)),), fill, dtype=torch.uint8)
    codec.encode(values, data)
    return data


def decode(name, data, count, dtype=torch.float32, share=0.05):
    out = torch.full((count,), 77.0, dtype=dtype)
    make_codec(name, share).decode(data, out)
    return out


def round_trip(name, values, share=0.05):
    return decode(name, encode(name, values, share=share), len(values), values.dtype, share)


def as_bytes(packed):
    return torch.tensor(list(packed + bytes(-len(packed) % 8)), dtype=torch.uint8)


def test_none_is_no_codec():
    assert make_codec("none", 0.05) is None


@pytest.mark.parametrize(
    ("name", "ratio"), [("bf16", 2), ("int8", 3.9), ("int4", 7.7), ("top-k", 19.9)]
)
def test_bytes_saved(name, ratio):
    assert 4 * PIECE / make_codec(name, 0.05).size(PIECE) >= ratio


@every_codec
@both_dtypes
@pytest.mark.parametrize("count", [0, 1, 2, 7, 127, 128, 129, 1001, 65_537, PIECE])
def test_any_length_encodes_the_same_whatever_the_buffer_held(name, dtype, count):
    values = noise(count, dtype)
    data = encode(name, values)
    assert len(data) % 8 == 0
    assert torch.equal(values, noise(count, dtype))
    assert torch.equal(data, encode(name, values, fill=0))
    exact = decode(name, data, count, torch.float64)
    assert torch.equal(decode(name, data, count).double(), exact), "decoding must not round"
    bound = {"bf16": 2**-8, "int8": 0.01, "int4": 0.15, "top-k": 0.9}[name]
    assert (exact - values).norm() <= bound * values.norm()


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7)])
def test_each_value_is_within_half_a_step_of_its_own_block(name, largest):
    blocks = noise(128 * 2000).view(-1, 128) * torch.logspace(-30, 30, 2000)[:, None]
    errors = (round_trip(name, blocks.view(-1)).view(-1, 128) - blocks).abs()
    assert (errors.amax(1) <= 0.503 * blocks.abs().amax(1) / largest).all()


@pytest.mark.parametrize(("share", "kept"), [(1e-9, 256), (0.05, 10_001), (0.5, 100_001)])
def test_top_k_keeps_the_largest_and_breaks_ties_by_position(share, kept):
    values = (noise(200_001) * 20).round()
    order = np.argsort(-values.abs().numpy(), kind="stable")[:kept]
    expected = torch.zeros_like(values)
    expected[order] = values[order]
    assert torch.equal(round_trip("top-k", values, share), expected)


@every_codec
@settings(deadline=None, max_examples=60)
@given(arrays(np.float64, st.integers(1, 600), elements=st.floats(-1e37, 1e37)))
def test_every_codec_is_a_contraction(name, array):
    values = torch.tensor(array)
    errors = round_trip(name, values) - values
    assert (errors.abs() <= values.abs()).all()
    if values.abs().max() > 1e-30:
        assert errors.square().sum() <= (1 - 0.9 / len(values)) * values.square().sum()


@every_codec
def test_error_feedback_stays_bounded(name):
    drift = noise(1000, torch.float64) * torch.logspace(-4, 0, 1000)
    error = torch.zeros_like(drift)
    for step in range(1000):
        owed = error + drift + 0.01 * noise(1000, torch.float64, step)
        error = owed - round_trip(name, owed)
        assert error.norm() < 20 * drift.norm()


@every_codec
@both_dtypes
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("position", [0, 500, 1000])
@pytest.mark.filterwarnings("error")
def test_a_value_that_is_not_finite_is_never_hidden(name, dtype, bad, position):
    values = noise(1001, dtype)
    values[position] = bad
    assert not round_trip(name, values)[position].isfinite()


@every_codec
def test_zeros_stay_zero(name):
    assert not round_trip(name, torch.zeros(300)).any()


@pytest.mark.parametrize(
    ("name", "packed", "expected"),
    [
        ("bf16", struct.pack("<2H", 0x3FC0, 0xC000), [1.5, -2]),
        ("int8", struct.pack("<H3b", 0x3F00, 127, -3, 0), [63.5, -1.5, 0]),
        ("int4", struct.pack("<H2B", 0x3F00, 0xEF, 0x05), [3.5, -1.5, -1]),
        ("top-k", struct.pack("<I6H", 3, 0, 1, 2, 0, 0, 0xC000), [0, 0, -2]),
    ],
)
def test_the_bytes_on_the_wire(name, packed, expected):
    assert decode(name, as_bytes(packed), len(expected)).tolist() == expected
    assert torch.equal(encode(name, torch.tensor(expected, dtype=torch.float32)), as_bytes(packed))


@every_codec
def test_a_piece_of_the_wrong_length_is_refused(name):
    with pytest.raises(ProtocolError, match="1000 compressed values take"):
        decode(name, encode(name, noise(1000))[:-8], 1000)


@pytest.mark.parametrize(
    ("listed", "positions"), [(2, (0, 2)), (2, (1, 1)), (2, (1, 0)), (1, (0, 1)), (2**31, (0, 1))]
)
def test_bad_top_k_positions_are_refused(listed, positions):
    with pytest.raises(ProtocolError, match="top-k"):
        decode("top-k", as_bytes(struct.pack("<I4H", listed, *positions, 0x3F80, 0x3F80)), 2)
