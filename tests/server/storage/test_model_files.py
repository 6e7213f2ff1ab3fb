"""Model files are written a block at a time, and safetensors itself reads them back."""

import tracemalloc
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from localsgd_common.model.layout import BUFFER, DTYPES, FROZEN, Layout, allocate
from localsgd_protos import training_pb2 as pb
from localsgd_server.storage import models
from localsgd_server.storage.checkpoints import Checkpoints
from localsgd_server.storage.history import History
from support.raw_client import spec

LARGE = 6_000_000


@pytest.fixture
def run(tmp_path):
    """Store round 1 of a model with every dtype. Yield the checkpoints, and its tensors."""
    tensors = [spec(name, [3], name, BUFFER) for name in DTYPES]
    tensors += [spec("w", [LARGE]), spec("base", [LARGE], kind=FROZEN), spec("none", [0, 2])]
    tensors.append(spec("scalar", [], "float64"))
    tensors[-4].ties.append("twin")
    layout = Layout(pb.Layout(tensors=tensors))
    data, expected = allocate(layout.nbytes + layout.frozen_bytes), {}
    for slot in layout.slots:
        values = slot.view(data).copy_(torch.rand(slot.shape) * 100)
        expected |= dict.fromkeys((slot.name, *slot.ties), values)
    (tmp_path / "checkpoints").mkdir()
    with closing(History(tmp_path, create=True)) as history, closing(Checkpoints(tmp_path)) as kept:
        models.store_layout(history, layout)
        kept.save_frozen(data[layout.nbytes :])
        kept.save(1, {"published": data[: layout.nbytes]}, (), 0)
        yield kept, expected


def test_an_export_never_holds_the_model_in_memory(tmp_path, run):
    tracemalloc.start()  # It sees NumPy's memory, and so that of `allocate`.
    try:
        models.export_model(tmp_path, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * LARGE / 2
    torch.testing.assert_close(load_file(tmp_path / "out"), run[1], rtol=0, atol=0)


def test_an_export_whose_round_is_overwritten_takes_a_later_one(tmp_path, run, monkeypatch):
    write, kept = models.write_model, run[0]

    def overtaken(path, model, provenance):
        for round in range(2, 5) if provenance.round == 1 else ():
            kept.save(round, {"published": allocate(model.layout.nbytes)}, (), 0)
        write(path, model, provenance)

    monkeypatch.setattr(models, "write_model", overtaken)
    assert models.export_model(tmp_path, tmp_path / "out").round == 4
    assert not load_file(tmp_path / "out")["w"].any()
