"""A coordinator that outlives its runs: one port, one set of invites, and a queue."""
