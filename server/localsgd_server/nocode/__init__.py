"""How the sites of a no-code run agree on their columns."""
