"""What binds a site's own process in a run: its turn under an agent, its policy and its log."""
