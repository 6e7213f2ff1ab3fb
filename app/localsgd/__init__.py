"""Train one model across machines that cannot pool their data."""
