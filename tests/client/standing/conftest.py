import pytest

from harness import PATIENCE, ServerThread
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience, read_welcome
from localsgd_client.oversight import turn as turns
from localsgd_client.oversight.log import RunLog


@pytest.fixture
def server(tmp_path):
    servers = []

    def start(**settings):
        settings = {"clients": 1, "rounds": 3, "local_steps": 4} | settings
        servers.append(ServerThread(tmp_path / f"run{len(servers)}", **settings).start())
        return servers[-1]

    yield start
    for each in servers:
        each.stop()


@pytest.fixture
def under_agent(monkeypatch, tmp_path):
    """Give this process the turn that an agent would, and return the run's log."""
    monkeypatch.setattr(turns, "_take_turn", turns.Turn.model_validate_json)  # It holds no lease.

    def begin(server, policy=None, approved=False):
        monkeypatch.delenv(turns.VARIABLE, raising=False)
        endpoint = Endpoint.parse(server.address, "other", True)
        run = read_welcome(endpoint, Patience(PATIENCE))
        endpoint.unpin()
        turn = turns.Turn(
            site="alice",
            run_id=run.run_id,
            state_dir=tmp_path / "state",
            folder=tmp_path / "state" / "runs" / run.run_id,
            lease=tmp_path / "lease",
            policy=policy,
            approved=turns.digest_of(turns.terms_of(run)) if approved else None,
        )
        turn.folder.mkdir(parents=True, exist_ok=True)
        monkeypatch.setenv(turns.VARIABLE, turn.variables()[turns.VARIABLE])
        return RunLog(turn.folder)

    return begin
