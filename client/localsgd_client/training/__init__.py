"""A user's training loop as a site: hooks, schedule, ranks and saved state."""
