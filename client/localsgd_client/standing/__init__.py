"""`localsgd site`: an agent that stays connected, and starts a command for each run."""
