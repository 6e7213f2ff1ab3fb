"""A user's model as named tensors and as bytes."""
