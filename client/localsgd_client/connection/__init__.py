"""A site's connection to the coordinator."""
