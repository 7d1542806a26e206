"""Progress bars, drawn by rank 0 only."""

import os
from collections.abc import Iterable

from tqdm.auto import tqdm


def track_progress[T](
    iterable: Iterable[T], description: str | None, total: int | None = None
) -> "tqdm[T]":
    """Wrap an iterable in a progress bar on standard error, if that is a terminal.

    Args:
        iterable: The items to iterate over.
        description: The text in front of the bar. `None` disables the bar.
        total: The number of items, for an iterable that has no length.

    Returns:
        A `tqdm` that yields the items of `iterable`.
    """
    is_hidden = description is None or os.environ.get("RANK", "0") != "0"
    # With None, tqdm draws only on a terminal or in a notebook.
    disable = True if is_hidden or os.environ.get("TQDM_DISABLE", "") not in ("", "0") else None
    return tqdm(iterable, description, total, leave=False, mininterval=0.5, disable=disable)
