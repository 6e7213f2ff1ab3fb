"""The stages that an update passes through."""
