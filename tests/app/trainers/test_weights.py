"""Lightning and Hugging Face's Trainer reach the weights of the plain loop, on the same batches."""

import pytest

import localsgd
import localsgd.lightning
from harness import ServerThread, in_thread, results
from support.federation import (
    ROUNDS,
    STEPS,
    Learner,
    assert_same,
    reference,
    settings_for,
    take_part,
)
from support.trainers import with_lightning, with_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
@pytest.mark.parametrize(
    ("algorithm", "accumulate"),
    [("local-sgd", 1), ("fedprox", 2), ("scaffold", 2), ("scaffnew", 1)],
)
def test_a_trainer_reaches_the_weights_of_the_plain_loop(tmp_path, train, algorithm, accumulate):
    alice, first_batches = Learner("alice"), Learner("alice")
    with ServerThread(tmp_path / "run", **settings_for(algorithm)) as server:
        bob = in_thread(take_part, server, Learner("bob"))
        train(server.address, alice, tmp_path, accumulate)
        results([bob])
    assert_same(server.model(), reference(Learner, algorithm)[0])
    assert_same(alice.model.state_dict(), server.model(), 0)
    losses = [first_batches.loss(first_batches.batch()).item() for _ in range(STEPS)]
    assert server.rounds()[0].metrics["loss"] == pytest.approx(sum(losses) / STEPS, rel=0.4)


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
def test_a_trainer_that_runs_out_of_steps_leaves_and_says_so(tmp_path, train):
    with ServerThread(tmp_path / "run", **settings_for("local-sgd") | {"clients": 1}) as server:
        with pytest.raises(localsgd.SettingsError, match="ran out of steps after round 1 of 3"):
            train(server.address, Learner("alice"), tmp_path, steps=STEPS + 1)
        train(server.address, Learner("alice"), tmp_path)
        assert len(server.rounds()) == ROUNDS


def test_a_misspelt_option_is_refused_before_training():
    with pytest.raises(localsgd.SettingsError, match="privat"):
        localsgd.lightning.LocalSGDCallback("alice.invite", privat=["head.*"])
