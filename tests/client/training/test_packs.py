import pytest
import torch

from localsgd_client.training.packs import Packs
from localsgd_common.errors import StorageError

VALUES = 10_000


def state_of(moment, **exchange):
    return {"optimizers": [{"state": {0: {"moment": moment}}}], "exchange": exchange, "marks": {}}


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_tensor_is_written_again_only_once_it_has_changed(tmp_path):
    packs, (moment, control) = Packs(tmp_path / "a-1.pt"), torch.randn(2, VALUES)
    packs.store(state_of(moment, pending=control))
    packs.store(state_of(moment, control=control.clone()))
    assert stored_bytes(tmp_path) == 2 * 4 * VALUES

    moment.data[-1] += 1
    stored = packs.store(state := state_of(moment, control=control))
    packs.drop_unused()
    assert stored_bytes(tmp_path) == 3 * 4 * VALUES
    torch.testing.assert_close(Packs(tmp_path / "a-1.pt").fetch(stored), state, rtol=0, atol=0)


def test_tensors_that_stop_changing_one_by_one_do_not_fill_the_disk(tmp_path):
    packs, layers = Packs(tmp_path / "a-1.pt"), torch.randn(20, VALUES)
    others = Packs(tmp_path / "ma-1.pt").store(state_of(layers[0]))
    for frozen in range(20):
        layers[frozen:] += 1
        packs.store(state_of(list(layers)))
        packs.drop_unused()
        assert len(list(tmp_path.glob("a-*"))) <= 3
    assert "optimizers" in Packs(tmp_path / "ma-1.pt").fetch(others)


def test_tensors_come_back_apart_and_with_their_types_and_strides(tmp_path):
    packs, zeros = Packs(tmp_path / "a-1.pt"), torch.zeros(100, 200, dtype=torch.bfloat16)
    state = state_of(zeros, same=zeros.clone(), turned=torch.randn(100, 200).T)
    found = packs.fetch(packs.store(state))
    torch.testing.assert_close(found, state, rtol=0, atol=0, check_stride=True)
    found["exchange"]["same"] += 1
    assert not found["optimizers"][0]["state"][0]["moment"].any()


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_text("?")])
def test_a_lost_pack_costs_no_private_tensor(tmp_path, caplog, harm):
    packs, private = Packs(tmp_path / "a-1.pt"), {"head": torch.randn(VALUES)}
    stored = packs.store(state_of(torch.randn(VALUES)) | {"private": private})
    harm(*tmp_path.iterdir())
    assert packs.fetch(stored) == {"private": private, "marks": {}}
    assert "start over" in caplog.text


def test_a_pack_that_cannot_be_written_is_a_storage_error(tmp_path):
    with pytest.raises(StorageError, match="cannot write"):
        Packs(tmp_path / "missing" / "a-1.pt").store(state_of(torch.randn(VALUES)))


def test_a_site_that_dies_in_every_save_does_not_fill_the_disk(tmp_path):
    saved = Packs(tmp_path / "a-1.pt").store(state := state_of(torch.randn(VALUES)))
    for _ in range(5):
        packs = Packs(tmp_path / "a-1.pt")
        torch.testing.assert_close(packs.fetch(saved), state, rtol=0, atol=0)
        packs.store(state_of(torch.randn(VALUES)))
    assert stored_bytes(tmp_path) == 2 * 4 * VALUES
