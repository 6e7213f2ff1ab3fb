"""One run: its sites, its rounds, and the loop that carries them out."""
