"""Showing text that another party has written."""


def printable(text: str) -> str:
    """Return `text` such that it can neither move the cursor nor start a line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
