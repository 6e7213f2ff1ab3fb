"""The wire contract between the coordinator and its clients."""
