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
_lock = Lock()
_holders: list[Any] = []  # one entry for each fit under way; the first holds BLAS's own settings


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def own_threads(columns: int) -> Iterator[None]:
    """Take over as many threads as BLAS was allowed, and hold BLAS to one meanwhile."""
    if columns > NARROW:
        yield
        return
    with _lock:
        _holders.append(_holders[0] if _holders else [library.num_threads for library in _blas()])
        allowed = _holders[0]
        for library in _blas():
            library.set_num_threads(1)
    token = _threads.set(min(max(allowed, default=1), MOST_THREADS))
    try:
        yield
    finally:
        _threads.reset(token)
        with _lock:
            _holders.pop()
            for library, count in zip(_blas(), () if _holders else allowed, strict=False):
                library.set_num_threads(count)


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
