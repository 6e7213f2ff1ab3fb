"""Text for messages: another party's words, and lists of names."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Return `text` such that it can neither move the cursor nor start a line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def some(names: Iterable[str]) -> str:
    """Return the first few names, for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - 5} more" if len(ordered) > 5 else ""
    return ", ".join(ordered[:5]) + more
