"""Work on a large model, shared among idle cores.

The items are independent, and each is done by one thread, so no bit depends on how many there are.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from localsgd_common.model.framing import Piece

Item = TypeVar("Item")
Result = TypeVar("Result")

# A thread pays for itself from about this many values.
VALUES_PER_THREAD = 1 << 20
_PIECES_PER_TASK = 16


def share(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Return `work` of each item, in order, from at most this many threads."""
    if (threads := min(threads, len(items), os.cpu_count() or 1)) <= 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def map_pieces(work: Callable[[Piece], Result], pieces: list[Piece], terms: int) -> list[Result]:
    """Each thread has a piece of all the `terms` in hand, so many sites get fewer threads."""
    starts = range(0, len(pieces), _PIECES_PER_TASK)
    tasks = [pieces[start : start + _PIECES_PER_TASK] for start in starts]
    threads = min(4, len(pieces) // _PIECES_PER_TASK, 256 // terms)
    return list(chain.from_iterable(share(lambda task: list(map(work, task)), tasks, threads)))
