from contextlib import closing

import pytest

from support.hubs import HubThread, Standing
from support.invited_sites import NAMES


@pytest.fixture
def stopped_hub(tmp_path):
    hub = HubThread(tmp_path / "hub")
    hub.invites = {name: hub.invite(name) for name in NAMES}
    return hub


@pytest.fixture
def hub(stopped_hub):
    with stopped_hub:
        yield stopped_hub


@pytest.fixture
def stand(hub, stack):
    return lambda name, **options: stack.enter_context(
        closing(Standing(hub.invites[name], **options))
    )
