"""A site's half of an algorithm: the stages that its update passes through. See `chain`."""
