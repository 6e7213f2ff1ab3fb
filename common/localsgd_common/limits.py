"""Stated limits. Whatever passes one is refused before memory is set aside for it."""

import re

MAX_CLIENTS = 10_000
MIN_SECURE_SITES = 3
"""From a sum of two, each site could work out the other's update."""
MAX_SECURE_SITES = 100
MAX_TENSORS = 20_000
MAX_TENSOR_NAME = 512
MAX_DIMENSIONS = 16
MAX_LOCAL_STEPS = 10**9
MAX_EXAMPLES = 10**15
MAX_METRICS = 64
"""Logged metrics, and again evaluation metrics, of one client. A run keeps twice as many names."""
MAX_METRIC_NAME = 128
LARGEST_SQUARE = 1e36
"""Below this sum of squares in one piece of an update, nothing that is computed can overflow."""
MAX_CONFIG_BYTES = 8192
"""The `config` table, as JSON."""
MAX_REASON = 600
"""The characters of a site's own words that are shown to the operator."""
MAX_MESSAGE_BYTES = 8 << 20
MAX_LANES = 64
"""Further connections for sites on long and fast links, between all of them."""
MAX_UNASKED_MESSAGES_PER_SECOND = 100
"""Messages that carry no part of an update that the coordinator is waiting for."""
HEARTBEAT_SECONDS = 4.0
"""The longest that either end stays silent. gRPC pings a peer that has been silent for longer, and
on a slow link the ping would wait behind a transfer until it timed out."""

MAX_SWEEP_RUNS = 1000
MAX_SITE_STATE_BYTES = 16_384
"""One message from a standing site, with the names of its tasks."""

CLIENT_NAME = re.compile(r"[^\W_][\w.@-]{0,63}")
CLIENT_NAME_RULE = "up to 64 letters, digits and `_.@-`, starting with a letter or digit"
PLAIN_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,62}[A-Za-z0-9])?")
"""Of a run or a task. It is safe as a file's name, and cannot pass for a flag."""
PLAIN_NAME_RULE = "up to 64 of A-Z, a-z, 0-9 and `_.-`, starting and ending with a letter or digit"
