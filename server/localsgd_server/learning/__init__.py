"""The coordinator's half of each algorithm. Nothing here does I/O."""
