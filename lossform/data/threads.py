"""Who gets the cores. On narrow data BLAS's threads cost more than they give, so blocks are shared out instead."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

NARROW = 400  # columns
ONE_THREAD = 2000  # entries of X, below which BLAS uses no threads, and setting its limit would only wake them
MOST_THREADS = 4  # beyond this, the interpreter lock is the limit

_helpers: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("helpers", default=None)  # and how many
_limiting = Lock()  # held by the one fit that has changed BLAS's limit


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def own_threads(columns: int) -> Iterator[None]:
    """Take over as many threads as BLAS was allowed, and hold BLAS to one meanwhile.

    Only the thread that set OpenBLAS's limit can restore it, so a fit that overlaps another leaves it alone.
    """
    if columns > NARROW or not _limiting.acquire(blocking=False):
        yield
        return
    allowed = max((library.num_threads for library in _blas().lib_controllers), default=1)
    count = min(allowed, MOST_THREADS) - 1
    pool = ThreadPoolExecutor(max(count, 1))  # it starts no thread until it is given work
    token = _helpers.set((pool, count))
    try:
        with _blas().limit(limits=1), pool:
            yield
    finally:
        _helpers.reset(token)
        _limiting.release()


def in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """[work(item) for item in items], whatever the number of threads."""
    pool, most = _helpers.get() or (None, 0)
    results, todo = [None] * len(items), iter(enumerate(items))

    @np.errstate(all="ignore")
    def drain() -> None:
        for i, item in todo:
            results[i] = work(item)

    helpers = [pool.submit(drain) for _ in range(min(most, len(items) // 2 - 1))] if pool else []
    drain()
    for helper in helpers:
        helper.result()
    return results
