"""Parts are refused for what they declare, and what they declare is true."""

import pytest
import torch

from localsgd_common.errors import SettingsError
from localsgd_common.settings import parse_settings
from localsgd_common.settings.algorithms import ALGORITHMS, Algorithm
from localsgd_common.settings.codecs import CODECS
from localsgd_common.settings.needs import Need
from localsgd_common.update.codecs import make_codec


def test_any_part_is_refused_for_what_it_declares(monkeypatch):
    corrected, compressed = {"algorithm": "fedprox"}, {"compression": "int8"}
    parse_settings(corrected | compressed | {"aggregate": "median"})
    monkeypatch.setitem(ALGORITHMS, "fedprox", Algorithm("proximal", needs=[Need.PLAIN_MEAN]))
    monkeypatch.setitem(CODECS, "int8", [Need.EVERY_VALUE])
    with pytest.raises(SettingsError, match="'median'` cannot protect fedprox"):
        parse_settings(corrected | {"aggregate": "median"})
    with pytest.raises(SettingsError, match="would discard most of what `int8` sends"):
        parse_settings(compressed | {"aggregate": "median"})
    parse_settings(corrected | compressed)


@pytest.mark.parametrize("name", [name for name in CODECS if name != "none"])
def test_a_codec_that_drops_most_values_says_so(name):
    codec, values = make_codec(name, 0.05), torch.linspace(1, 2, 10_000)
    encoded = torch.empty(codec.size(len(values)), dtype=torch.uint8)
    codec.encode(values, encoded)
    codec.decode(encoded, values)
    assert (values.count_nonzero() < len(values) / 2) == (Need.EVERY_VALUE in CODECS[name])


def test_every_algorithm_that_cannot_do_without_control_variates_needs_the_mean():
    for algorithm in ALGORITHMS.values():
        if algorithm.correction == "control" and not algorithm.tuned:
            assert Need.PLAIN_MEAN in algorithm.needs
