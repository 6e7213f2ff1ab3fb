"""Sites agree on one schema over real sockets, and one that does not fit is told why."""

import asyncio
import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pyarrow as pa
import pytest

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.nocode.agreement import Negotiation
from localsgd_client.nocode.readers import from_array, from_arrow
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_common.errors import DataError, NetworkError, SettingsError
from localsgd_common.invite import NAME_KEY
from localsgd_common.nocode.merge import merge
from localsgd_common.nocode.schema import Summary
from localsgd_common.settings import Settings
from localsgd_protos.training_pb2 import Welcome
from localsgd_server.nocode import schema_service
from localsgd_server.nocode.fit import find_conflicts
from localsgd_server.nocode.study import Study
from localsgd_server.storage.history import History

AGES = list(np.linspace(20, 60, 40))
GOOD = {"age": AGES, "ward": ["north", "south"] * 20, "y": ["ill"] * 20 + ["well"] * 20}
AGE_AS_TEXT = GOOD | {"age": ["young", "old"] * 20}


@pytest.fixture(autouse=True)
def wait_for_refused_sites(monkeypatch):
    monkeypatch.setattr(schema_service, "MENDING_SECONDS", 1000)


def site_of(columns):
    source = from_arrow("t", pa.table(columns), ReadOptions())
    return prepare_site(source, None, "y", 0, ColumnChoices(one_row_each=True))


class Coordinator:
    """The schema service alone, on a thread."""

    def __init__(self, directory, **settings):
        self.events = []
        self.pool = ThreadPoolExecutor()
        self._history = History(directory, create=True)
        started = queue.Queue()
        serving = self._serve(Settings(target="y", **settings), started)
        self._thread = threading.Thread(target=asyncio.run, args=[serving])
        self._thread.start()
        if isinstance(error := started.get(), Exception):
            raise error

    async def _serve(self, settings, started):
        async def identify(context):
            return dict(context.invocation_metadata())[NAME_KEY].decode()

        server = grpc.aio.server()
        try:
            study = Study(settings, self._history)
        except SettingsError as error:
            started.put(error)
            return
        run = schema_service.Run(lambda: Welcome(**study.terms), lambda *_: None, lambda _: False)
        self.service = schema_service.SchemaService(
            study, self._history, identify, lambda *event: self.events.append(event), run
        )
        schema_service.add_schema_service(server, self.service)
        self.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        await server.start()
        started.put(None)
        await self._stop.wait()
        await server.stop(None)

    def close(self):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self.pool.shutdown()
        self._history.close()

    def offer(self, name, columns):
        summary = site_of(columns).summary if columns else Summary()
        negotiation = Negotiation(Endpoint.parse(self.address, name, True), patience=0)
        return self.pool.submit(lambda: negotiation.agree(summary)[0])

    def wait_for(self, reason):
        while reason not in self.service.waiting_reason:
            time.sleep(0.02)


def coordinator(directory, **settings):
    return contextlib.closing(Coordinator(directory, **settings))


def test_spelling_and_order_do_not_matter_and_sites_may_lack_values(tmp_path):
    other = {" Y": ["WELL ", "gone"] * 20, "WARD": ["East"] * 40, "Age": [a + 30 for a in AGES]}
    with coordinator(tmp_path) as run:
        offers = [run.offer("alice", GOOD), run.offer("bob", other)]
        card, same = (offer.result() for offer in offers)
        assert run.service.waiting_reason is None
    assert card == same
    assert (card.model, card.classes) == ("logistic", ("gone", "ill", "well"))
    age, ward = card.features
    assert ward.categories == ("East", "north", "south")
    pooled = np.array(AGES + other["Age"])
    assert age.scaling.mean == pytest.approx(pooled.mean(), abs=0.5)
    assert age.scaling.scale == pytest.approx(pooled.std(), rel=0.1)
    examples, _ = site_of(other).encode(card)
    assert examples.targets[:2].tolist() == [2, 0]
    assert examples.inputs[0, 1:].tolist() == [1, 0, 0]


def test_sites_that_do_not_fit_are_named_and_the_others_carry_on(tmp_path):
    with coordinator(tmp_path, clients=3) as run:
        with pytest.raises(DataError, match="dora has no column `y`"):
            run.offer("dora", None).result()
        good = [run.offer("alice", GOOD), run.offer("carol", GOOD)]
        message = "column `age` is text at bob but numeric at alice, carol"
        with pytest.raises(DataError, match=message):
            run.offer("bob", AGE_AS_TEXT).result()
        assert message in run.service.waiting_reason
        assert ("refused", "bob", message) in run.events
        card = run.offer("bob", GOOD).result()
        assert [offer.result() for offer in good] == [card, card]
        with pytest.raises(DataError, match="`age` is text at late but numeric at the other"):
            run.offer("late", AGE_AS_TEXT).result()


def test_an_even_split_waits_for_another_site(tmp_path, monkeypatch):
    monkeypatch.setattr(schema_service, "TIE_SECONDS", 1000)
    with coordinator(tmp_path) as run:
        alice, bob = run.offer("alice", AGE_AS_TEXT), run.offer("bob", GOOD)
        run.wait_for("2 of 2")
        assert run.offer("carol", AGE_AS_TEXT).result() == alice.result()
        with pytest.raises(DataError, match="`age` is numeric at bob"):
            bob.result()


def test_an_even_split_that_nobody_settles_goes_against_text(tmp_path, monkeypatch):
    monkeypatch.setattr(schema_service, "TIE_SECONDS", 0.01)
    with coordinator(tmp_path) as run:
        alice, bob = run.offer("alice", AGE_AS_TEXT), run.offer("bob", GOOD)
        with pytest.raises(DataError, match="`age` is text at alice but numeric at bob"):
            alice.result()
        assert not bob.done()
    with pytest.raises(NetworkError):
        bob.result()


def test_a_site_with_other_columns_does_not_count(tmp_path):
    with coordinator(tmp_path, clients=3) as run:
        alice, _ = run.offer("alice", GOOD), run.offer("bob", GOOD)
        with pytest.raises(DataError, match=r"carol lacks most .* `age`, `ward`"):
            run.offer("carol", {"height": AGES, "y": GOOD["y"]}).result()
        assert not alice.done()
        run.offer("carol", {"age": AGES, "y": GOOD["y"]}).result()
        assert any("carol has no column `ward`" in message for *_, message in run.events)


IN_DAYS = GOOD | {"age": [365 * age for age in AGES]}


def test_the_run_does_not_go_on_without_a_site_in_other_units(tmp_path, monkeypatch):
    monkeypatch.setattr(schema_service, "MENDING_SECONDS", 0)
    with coordinator(tmp_path, clients=3) as run:
        alice, _ = run.offer("alice", GOOD), run.offer("bob", GOOD)
        with pytest.raises(DataError, match=r"`age` has mean 14600 .* at carol but mean 40 .* at"):
            run.offer("carol", IN_DAYS).result()
        with pytest.raises(TimeoutError):
            alice.result(0.2)
        assert "--allow-different 'age'" in run.service.waiting_reason
        assert run.offer("carol", GOOD).result() == alice.result()


def test_an_even_disagreement_refuses_both_until_it_is_allowed(tmp_path):
    with coordinator(tmp_path) as run:
        for offer in [run.offer("alice", GOOD), run.offer("bob", IN_DAYS)]:
            with pytest.raises(DataError, match="same codes and units"):
                offer.result()
    with coordinator(tmp_path, allow_different="Age") as run:
        offers = [run.offer("alice", GOOD), run.offer("bob", IN_DAYS)]
        assert offers[0].result() == offers[1].result()


@pytest.mark.parametrize("name", ["alice", "late"])
def test_a_late_site_or_a_changed_file_is_compared_after_a_restart(tmp_path, name):
    with coordinator(tmp_path, clients=1) as run:
        run.offer("alice", GOOD).result()
    with coordinator(tmp_path) as run, pytest.raises(DataError, match="`age` has mean"):
        run.offer(name, IN_DAYS).result()


def test_the_schema_survives_a_restart_and_cannot_be_changed(tmp_path):
    with coordinator(tmp_path, clients=1) as run:
        card = run.offer("alice", GOOD).result()
    with coordinator(tmp_path, clients=2) as run:
        assert run.offer("bob", GOOD | {"ward": ["west"] * 40}).result() == card
    with pytest.raises(SettingsError, match="`model` is `logistic` in this run"):
        Coordinator(tmp_path, model="mlp")


@pytest.mark.parametrize(
    ("y", "settings", "task"),
    [
        ([0, 1] * 20, {}, "classification"),
        ([0, 1] * 20, {"model": "linear"}, "regression"),
        ([0.5, 1.5] * 20, {"model": "mlp"}, "regression"),
        (AGES, {}, "regression"),
    ],
)
def test_the_task_follows_from_the_model_and_the_target(y, settings, task):
    assert merge({"a": site_of(GOOD | {"y": y}).summary}, Settings(**settings)).task == task


def test_a_quantity_cannot_be_classified():
    with pytest.raises(DataError, match="--model linear"):
        merge({"a": site_of(GOOD | {"y": AGES}).summary}, Settings(model="logistic"))


def test_too_few_events_are_called_so():
    with pytest.raises(DataError, match=r"too few events.* other than '0'"):
        merge({"a": site_of(GOOD | {"y": [1] * 4 + [0] * 36}).summary}, Settings())


def test_images_of_another_size_are_a_conflict():
    def images(side):
        pixels = np.random.default_rng(0).random((10, side, side))
        source = from_array("a", pixels, np.arange(10) % 2, ReadOptions())
        return prepare_site(source, None, None, 0, ColumnChoices()).summary

    conflicts = find_conflicts({"a": images(8), "b": images(8), "c": images(4)})
    assert [conflict.message for conflict in conflicts.values()] == [
        "the image size is 1×4×4 at c but 1×8×8 at a, b"
    ]


def test_rows_of_classes_that_nobody_agreed_on():
    card = merge({"a": site_of(GOOD).summary}, Settings())
    examples, _ = site_of(GOOD | {"y": ["typo", *GOOD["y"][1:]]}).encode(card)
    assert len(examples) == 39
    with pytest.raises(DataError, match="such as 'krank', which is not among the agreed classes"):
        site_of(GOOD | {"y": ["krank"] * 40}).encode(card)


def test_other_codes_show_at_a_site_with_too_few_events_to_send_them():
    card = merge({"a": site_of(GOOD | {"y": [0, 1] * 20}).summary}, Settings())
    with pytest.raises(DataError, match="code the outcome in another way"):
        site_of(GOOD | {"y": [1] * 37 + [2] * 3}).encode(card)
