"""`localsgd demo`: four sites that each see a few of the ten digits."""
