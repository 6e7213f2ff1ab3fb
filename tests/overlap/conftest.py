import pytest

from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.forecast import Forecaster
from support.overlapping import FORECAST


@pytest.fixture
def fixed_forecast(monkeypatch):
    """The coordinator's choice of shares has tests of its own."""
    forecast = pb.Forecast(change=FORECAST[0], last_change=FORECAST[1], last_step=FORECAST[2])
    monkeypatch.setattr(Forecaster, "choose", lambda *_, **__: forecast)
