"""`personalize` on the models, losses and loaders that users have."""

import copy
import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import localsgd
from harness import ServerThread
from localsgd import personalize
from localsgd_client.personal.contest import Contest
from localsgd_client.personal.held_out import HeldOut
from localsgd_client.training.metrics import show_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count):
    x = torch.randn(count, 4)
    return x, (x[:, 0] + 0.3 * torch.randn(count) > -0.5).long()


def loader(count, size=16):
    return DataLoader(TensorDataset(*rows(count)), size, shuffle=True)


def loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def state(model):
    return copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_poor_fit_is_replaced_at_any_scale_of_the_loss(scale):
    model, held_out, test = nn.Linear(4, 2), rows(60), rows(1000)
    before, test_before = loss(model, held_out).item(), loss(model, test)
    choice = personalize(model, lambda *a: scale * loss(*a), [rows(200)], [held_out], steps=20)
    assert choice.is_personal
    assert choice.global_loss == pytest.approx(scale * before)
    assert choice.personal_loss == pytest.approx(scale * loss(model, held_out).item())
    assert loss(model, test) < test_before / 2


def test_the_true_model_stays_bit_for_bit():
    model = nn.Linear(4, 2)

    def drawn(count):
        x = torch.randn(count, 4)
        return [(x, model(x).softmax(1).multinomial(1)[:, 0])]

    before, training, held_out = state(model), drawn(20), DataLoader(drawn(400), None)
    generator = torch.get_rng_state()
    choice = personalize(model, loss, training, held_out, steps=10)
    assert torch.equal(generator, torch.get_rng_state())
    assert not choice.is_personal and "Kept the global" in str(choice)
    assert_unchanged(model, before)


@pytest.mark.parametrize("candidates", [1, 12])
def test_the_luckiest_of_useless_candidates_wins_as_seldom_as_one(candidates):
    wins = 0
    for _ in range(200):
        contest = Contest(torch.zeros(40).double(), torch.ones(40).double())
        gains = [contest.enter(torch.randn(40).double()) for _ in range(candidates)]
        margin = contest.margin()
        wins += any(gain.exceeds(margin) for gain in gains)
    assert wins / 200 == pytest.approx(stats.norm.sf(1), abs=0.07)


def test_a_batch_s_mean_gives_the_paired_t_test_of_its_rows():
    models, (x, y) = [nn.Linear(4, 2), nn.Linear(4, 2)], rows(25)
    first, second = (HeldOut(model, loss, [(x, y)], CPU).losses() for model in models)
    gain = Contest(*first).enter(second[0])
    by_row = (cross_entropy(model(x), y, reduction="none").detach() for model in models)
    assert gain.mean / gain.error == pytest.approx(stats.ttest_rel(*by_row).statistic, rel=1e-3)


def test_a_site_with_other_class_shares_and_few_rows_moves_only_the_biases():
    def batch(count):
        return [(torch.randn(count, 30), (torch.arange(count) % 10 > 0).long())]

    model = nn.Linear(30, 2)
    before = state(model)
    assert personalize(model, loss, batch(20), batch(40), steps=20).is_personal
    assert model.weight.equal(before["weight"]) and model.bias[1] > model.bias[0] + 1


class Merging(nn.Linear):
    """Like loralib's layers, it folds its trainable part into the frozen weight in eval mode."""

    def __init__(self):
        super().__init__(4, 2)
        self.requires_grad_(False)
        self.change, self.is_merged = nn.Parameter(torch.randn(2, 4)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.change.T)


@pytest.mark.parametrize("training", [True, False])
def test_a_layer_that_merges_its_weights_for_evaluation_keeps_its_frozen_part(training):
    model, held_out = nn.Sequential(Merging()), rows(200)
    frozen = model[0].weight.clone()
    choice = personalize(model.train(training), loss, loader(64), [held_out], steps=20)
    assert show_model(model, lambda seen: loss(seen, held_out).item()) == pytest.approx(
        choice.personal_loss, rel=1e-4
    )
    assert model[0].is_merged != training
    torch.testing.assert_close(model.train()[0].weight, frozen)


def test_only_trainable_parameters_change():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)
    model = nn.Sequential(*layers)
    model[0].requires_grad_(False).eval()
    gradient = model[3].bias.grad = torch.ones(2)
    training, held_out = loader(65, size=1), [*loader(50)]
    before, generator = state(model), torch.get_rng_state()
    with torch.no_grad():
        assert personalize(model, loss, training, held_out, steps=40).is_personal
    changed = {name for name, value in state(model).items() if not value.equal(before[name])}
    assert changed == {"1.weight", "1.bias", "3.weight", "3.bias"}
    assert [layer.training for layer in layers] == [False, True, True, True]
    assert model[3].bias.grad is gradient and model[3].weight.grad is None
    assert generator.equal(torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_a_shuffled_held_out_loader(dtype):
    def cast(model, batch):
        return cross_entropy(model(batch[0].to(dtype)).float(), batch[1])

    model = nn.Linear(4, 2).to(dtype)
    assert personalize(model, cast, loader(64), loader(64), steps=10).is_personal


def test_sparse_gradients_and_a_loss_that_pops_its_labels():
    def batches():
        words = torch.randint(6, (64,))
        return [{"words": words, "labels": words % 2}]

    def popping(model, batch):
        return cross_entropy(model(batch["words"]), batch.pop("labels"))

    model = nn.Embedding(6, 2, sparse=True)
    assert personalize(model, popping, batches(), batches(), steps=10).is_personal


def test_a_loss_that_compares_rows_with_each_other():
    def contrastive(model, x):
        return cross_entropy(model(x) @ x.T, torch.arange(len(x)))

    model, batches = nn.Linear(4, 4), torch.randn(2, 24, 4)
    assert personalize(model, contrastive, [batches[0]], [batches[1]], steps=10).is_personal


def test_batches_with_text_are_compared_whole():
    def with_text(model, batch):
        weights = torch.tensor([float(len(text)) for text in batch[2]])
        return (cross_entropy(model(batch[0]), batch[1], reduction="none") * weights).mean()

    batches = [(*rows(16), ["ab"] * 16) for _ in range(12)]
    model = nn.Linear(4, 2)
    assert "has 2" in personalize(model, with_text, batches[:4], batches[4:6]).reason
    assert personalize(model, with_text, batches[:4], batches[4:], steps=10).is_personal


@pytest.mark.slow
def test_a_hugging_face_model_with_lora():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2)
    lora = peft.LoraConfig(r=2, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    before, tokens = state(model), torch.randint(3, (6, 8, 10))
    batches = [transformers.BatchEncoding({"input_ids": x, "labels": x}) for x in tokens]
    choice = personalize(model, lambda m, batch: m(**batch).loss, batches[2:], batches[:2], steps=8)
    assert choice.is_personal
    assert all(
        value.equal(before[name]) != ("lora" in name) for name, value in state(model).items()
    )


def test_too_few_rows_and_divergence_keep_the_global_model():
    model, (x, y) = nn.Linear(4, 2), rows(20)
    before = state(model)
    few = personalize(model, loss, [(x, y)], [rows(4)])
    diverged = personalize(model, loss, [(x, y), (x * math.inf, y)], [rows(50)])
    assert "has 4" in few.reason and "finite" in diverged.reason
    for choice in few, diverged:
        assert not choice.is_personal and math.isnan(choice.personal_loss)
    assert_unchanged(model, before)


@pytest.mark.parametrize(("offset", "is_personal"), [(0, True), (1, False)])
def test_lower_rates_follow_a_divergence_and_a_negligible_gain_is_no_gain(offset, is_personal):
    model, held_out = nn.Linear(4, 2, bias=False), rows(99)
    start, constant = model.weight.detach().clone(), offset - loss(model, held_out).item()

    def fragile(model, batch):
        is_near = (model.weight - start).norm() < 1e-4
        return constant + loss(model, batch) * (1 if is_near else math.nan)

    choice = personalize(model, fragile, [rows(99)], [held_out], steps=5)
    assert choice.personal_loss < choice.global_loss and choice.is_personal == is_personal


def test_a_ddp_model_is_tuned_without_its_other_ranks(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        loss(model, rows(9)).backward()
        model.register_comm_hook(None, lambda state, bucket: pytest.fail("exchanged"))
        assert personalize(model, loss, [rows(99)], [rows(99)], steps=10).is_personal
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("held", [60, 20])
def test_training_rows_cannot_be_held_out_through_another_loader(held):
    data = TensorDataset(*rows(60))
    loaders = DataLoader(data, 32, shuffle=True), DataLoader(Subset(data, range(held)), 8)
    with pytest.raises(localsgd.SettingsError, match="other rows"):
        personalize(nn.Linear(4, 2), loss, *loaders)


@pytest.mark.parametrize("flags", [2, 6, 7])
def test_rows_of_a_few_flags_may_recur_by_chance(flags):
    def drawn():
        return [(torch.randint(2, (100, flags)).float(), torch.zeros(100).long())]

    assert personalize(nn.Linear(flags, 2), loss, drawn(), drawn(), steps=3).is_personal


def test_an_error_midway_leaves_the_global_model():
    model = nn.Linear(4, 2).eval()
    before = state(model)
    with pytest.raises(localsgd.DataError, match="only once"):
        personalize(model, loss, iter(loader(64)), loader(64))
    assert_unchanged(model, before)
    assert not model.training


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": nn.CrossEntropyLoss()}, "function of the model and a batch"),
        ({"loss": lambda *a: loss(*a).item()}, "float tensor, not float"),
        ({"loss": lambda *a: loss(*a).detach()}, "differentiable"),
        ({"loss": lambda *a: loss(*a) * math.nan}, "not finite on any"),
        ({"model": nn.Linear(4, 2).requires_grad_(False)}, "no trainable"),
        ({"training": rows(9)}, "list of batches"),
        ({"held_out": TensorDataset(*rows(9))}, "list of batches"),
        ({"held_out": []}, "no batches"),
        (dict.fromkeys(["training", "held_out"], loader(9)), "other rows"),
        ({"held_out": DataLoader(range(9), sampler=WeightedRandomSampler([1], 90))}, "row once"),
        ({"steps": 0}, "whole number"),
    ],
)
def test_bad_arguments(given, message):
    good = {"model": nn.Linear(4, 2), "loss": loss, "training": loader(9), "held_out": loader(9)}
    with pytest.raises(localsgd.Error, match=message):
        personalize(**good | given)


@pytest.mark.parametrize("epsilon", [None, 3])
def test_it_is_refused_during_a_run_and_lasts_after_one(tmp_path, epsilon):
    model, training, held_out = nn.Linear(4, 2), loader(64), loader(64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with ServerThread(tmp_path / "run", clients=1, rounds=2, local_steps=1) as server:
        site = {"name": "a", "insecure": True, "examples": 64, "state_dir": tmp_path / "state"}
        site["privacy"] = epsilon and localsgd.Privacy(epsilon)
        with localsgd.join(server.address, model, optimizer, **site) as run:
            for batch in run.batches(training):
                with pytest.raises(localsgd.SettingsError, match="after the run"):
                    personalize(model, loss, training, held_out)
                loss(model, batch).backward()
                optimizer.step()
            shared = state(model)
            assert personalize(model, loss, training, held_out, steps=10).is_personal
            personal = state(model)
        server.wait()
        torch.testing.assert_close(server.model("model.safetensors"), dict(shared))
    assert_unchanged(model, personal)
