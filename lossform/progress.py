"""The progress bar of long work."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, what: str, total: int | None = None) -> Any:
    """It appears after a second, and only in a terminal or a notebook."""
    return tqdm(items, desc=what, total=total, delay=1, leave=False, disable=None)
