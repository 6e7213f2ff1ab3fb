import os
import signal

import pytest

# Tests run many processes side by side, and torch's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# A job in the background inherits an ignored Ctrl-C, and would pass that on to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["support.fixtures"]


@pytest.fixture(autouse=True, scope="session")
def state_home(tmp_path_factory):
    """Keep what sites save by default out of the home folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
