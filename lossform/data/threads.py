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
MOST_THREADS = 4  # beyond this, the interpreter lock is the limit

_threads = ContextVar("threads", default=1)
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
    token = _threads.set(min(allowed, MOST_THREADS))
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _threads.reset(token)
        _limiting.release()


def in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """[work(item) for item in items], whatever the number of threads."""
    count, results, todo = min(_threads.get(), len(items) // 2), [None] * len(items), iter(enumerate(items))

    @np.errstate(all="ignore")
    def drain() -> None:
        for i, item in todo:
            results[i] = work(item)

    if count < 2:
        drain()
        return results
    with ThreadPoolExecutor(count - 1) as pool:
        helpers = [pool.submit(drain) for _ in range(count - 1)]
        drain()
        for helper in helpers:
            helper.result()
    return results
