"""Warning filters and standard output, changed for one thread only.

`warnings.catch_warnings` and `contextlib.redirect_stdout` act on the whole process, and overlapping uses leave it
changed for good.
"""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock, get_ident
from typing import Any


class _InThisThread:
    """Stands for a filter's regular expression, and matches only in the thread that made it."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.thread = pattern, get_ident()

    def match(self, message: str) -> bool:
        return self.thread == get_ident() and re.match(self.pattern, message) is not None


@contextmanager
def filtered_warnings(action: str, pattern: str = "") -> Iterator[None]:
    """Apply `action` to this thread's warnings that match the pattern."""
    filters: Any = warnings.filters
    entry = (action, _InThisThread(pattern), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the user may have reset the filters
            filters.remove(entry)


class _Muted:
    """Standard output, less what the muted threads write."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if get_ident() in _muted_threads or self.stream is None else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_lock = Lock()
_muted_threads: set[int] = set()


@contextmanager
def muted() -> Iterator[None]:
    """Drop what this thread prints."""
    with _lock:
        _muted_threads.add(get_ident())
        if not isinstance(sys.stdout, _Muted):
            sys.stdout = _Muted(sys.stdout)
    try:
        yield
    finally:
        with _lock:
            _muted_threads.remove(get_ident())
            if not _muted_threads and isinstance(sys.stdout, _Muted):
                sys.stdout = sys.stdout.stream
