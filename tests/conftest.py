import os

# Tests run many processes side by side, and torch's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

pytest_plugins = ["support.fixtures"]
