"""Bytes to and from the sites. Nothing here knows what a round is."""
