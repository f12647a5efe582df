"""Dask arrays and data frames as rows. A pass is one task a partition; only its result leaves the worker."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from lossform.data.arrays import Array
from lossform.data.inputs import (
    read_matrix,
    read_new,
    read_rows,
    read_vector,
    require_same_index,
    require_some_weight,
    require_weights,
)
from lossform.data.rows import Block, Names, Rows, concatenate
from lossform.errors import InputError

T = TypeVar("T")
FIRST_SAMPLE = 2**18  # rows that the first pass brings to the driver, at most


def is_lazy(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def read_data(X: Any, y: Any, weights: Any = None, several: bool = False) -> Rows:
    """Rows from data in memory or from Dask collections."""
    given = {"X": X, "y": y} | ({} if weights is None else {"weights": weights})
    if not any(map(is_lazy, given.values())):
        return read_rows(X, y, weights, several)
    return _counted(X, y, weights, _partitions(given))


def _counted(X: Any, y: Any, weights: Any, parts: list[Any]) -> "LazyRows":
    """The first pass: check each partition, count its rows and its weight, and draw a sample."""
    import dask

    quota = -(-min(FIRST_SAMPLE, 2**23 // _width(X)) // len(parts))
    firsts = dask.compute(*(dask.delayed(_first_look)(part, quota, i) for i, part in enumerate(parts)))
    sizes, totals, samples = zip(*firsts, strict=True)
    if not sum(sizes):
        raise InputError("X is empty: it has no rows. Give at least one.")
    require_some_weight(sum(totals))
    sample = concatenate(list(samples))
    return LazyRows(
        X, y, weights, sample.names, parts=tuple(parts), sizes=sizes, total_weight=sum(totals), first=sample
    )


def read_in_memory(X: Any, y: Any, weights: Any, purpose: str) -> Rows:
    """Checked rows, for work that needs them all at hand."""
    if any(map(is_lazy, (X, y, weights))):
        raise InputError(f"{purpose} needs all the rows at once. Call compute() on the data or on a sample of it.")
    return read_rows(X, y, weights).check()


@dataclass(frozen=True, eq=False, kw_only=True)
class LazyRows(Rows):
    parts: tuple[Any, ...]  # for each partition, the delayed X, y and weights
    sizes: tuple[int, ...]
    total_weight: float
    first: Rows  # a sample, drawn while the rows were counted

    lazy = True

    @property
    def n(self) -> int:
        return sum(self.sizes)

    @property
    def p(self) -> int:
        return self.first.p

    @property
    def weight(self) -> float:
        return self.total_weight

    def _each(self, visit: Callable[[Block], T], merge: Callable[[list[T]], T]) -> list[tuple[Any, int]]:
        import dask

        work = dask.delayed(partial(_visit, visit, merge, self.origin), traverse=False, name=f"visit-{_token()}")
        starts = np.cumsum((0, *self.sizes)).tolist()
        pieces = zip(self.parts, starts, self.sizes, strict=False)
        return [(dask.delayed(_call)(work, part, start), size) for part, start, size in pieces if size]

    def total(self, visit: Callable[[Block], T], merge: Callable[[list[T]], T], width: int = 5) -> T:
        import dask

        results = [result for result, _ in self._each(visit, merge)]
        join = dask.delayed(partial(_merge, merge), name=f"merge-{_token()}")
        while len(results) > 1:
            results = [join(*results[i : i + 16]) for i in range(0, len(results), 16)]
        return results[0].compute()

    def rowwise(self, compute: Callable[[Block], Array]) -> Any:
        import dask.array as da

        dtype = compute(self.first.block(slice(1))).dtype
        pieces = self._each(compute, np.concatenate)
        return da.concatenate([da.from_delayed(values, (size,), dtype) for values, size in pieces])

    def reweighted(self, weigh: Callable[[Block], Array]) -> "LazyRows":
        """The same rows with weights that each worker computes."""
        import dask

        change = dask.delayed(partial(_with_weights, weigh), name=f"reweigh-{_token()}")
        return _counted(self.X, self.y, True, [change(part) for part in self.parts])

    def with_responses(self, convert: Callable[[Array], Array]) -> "LazyRows":
        import dask

        change = dask.delayed(partial(_with_responses, convert), name=f"convert-{_token()}")
        return replace(self, parts=tuple(map(change, self.parts)), first=self.first.with_responses(convert))

    def draw(self, size: int, seed: int = 0) -> Rows:
        sample = self.first if size >= self.first.n else self.first.draw(size, seed)
        return sample if self.origin is None else replace(sample, origin=self.origin)


def predict_lazily(X: Any, coef: Array, intercept: float, names: Names) -> Any:
    if coef.ndim > 1:
        raise InputError("A fit of several outputs predicts only in memory. Call compute() on X, or use X @ fit.coef.")
    predict = partial(_predict, coef=coef, intercept=intercept, names=names)
    if hasattr(X, "map_partitions"):
        predict(X._meta)  # so that a missing column is reported now
        return X.map_partitions(predict, meta=np.empty(0))
    X = _as_table(X)
    predict(np.empty((0, X.shape[1])))
    return X.map_blocks(predict, drop_axis=1, meta=np.empty(0))


def _predict(X: Any, coef: Array, intercept: float, names: Names) -> Array:
    return read_new(X, len(coef), names) @ coef + intercept


def _as_table(array: Any) -> Any:
    """A Dask array whose chunks hold whole rows."""
    return array[:, None] if array.ndim == 1 else array.rechunk({1: -1})


def _width(X: Any) -> int:
    return max(X.shape[1], 1) if X.ndim > 1 else 1


def _partitions(given: dict[str, Any]) -> list[Any]:
    """For each partition, a delayed dict of the pieces of X, y and the weights that lie in it."""
    import dask
    import dask.array as da
    from dask.delayed import Delayed

    X, pieces = given["X"], {}
    if any(isinstance(data, Delayed) for data in given.values()):
        raise InputError("Delayed objects have no rows to go by. Wrap them with dask.array.from_delayed.")
    if all(hasattr(data, "map_partitions") and data.npartitions == X.npartitions for data in given.values()):
        # One expression, so that Dask reads each file once and splits X and y alike.
        meta = (None, object)
        joined = X.map_partitions(
            _bundle, *list(given.values())[1:], meta=meta, enforce_metadata=False, align_dataframes=False
        )
        return [part.iloc[0] for part in joined.to_delayed()]
    if not is_lazy(X):
        raise InputError("X is in memory but other data is in Dask partitions. Take all from one Dask frame.")
    if hasattr(X, "map_partitions"):
        pieces["X"] = X.to_delayed(optimize_graph=False)
        sizes = dask.compute(*map(dask.delayed(len), pieces["X"]))
    else:
        X = _with_known_sizes(X)
        pieces["X"], sizes = _as_table(X).to_delayed()[:, 0], X.chunks[0]
    for what, data in list(given.items())[1:]:
        if hasattr(X, "map_partitions") and hasattr(data, "index") and not isinstance(data, list | tuple):
            raise InputError(f"X and {what} are partitioned differently. Take both from one Dask frame or array.")
        data = _with_known_sizes(data) if is_lazy(data) else da.from_array(read_vector(data, what, sum(sizes)))
        if data.shape[0] != sum(sizes):
            raise InputError(f"X has {sum(sizes)} rows but {what} has {data.shape[0]}. Give them the same length.")
        pieces[what] = _as_table(data.rechunk({0: sizes})).to_delayed()[:, 0]
    return [dask.delayed(dict)(list(zip(pieces, part, strict=True))) for part in zip(*pieces.values(), strict=True)]


def _with_known_sizes(data: Any) -> Any:
    """As an array. Dask splits two selections from one Parquet table differently, so only counting can pair them."""
    array = data.to_dask_array() if hasattr(data, "map_partitions") else data
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape[0]) else array


def _bundle(*pieces: Any) -> Any:
    import pandas as pd

    return pd.Series([dict(zip(("X", "y", "weights"), pieces, strict=False))])


def _rows_of(part: dict[str, Any]) -> Rows:
    X, names = read_matrix(part["X"])
    y, w = (read_vector(part[what], what, X.shape[0]) if what in part else None for what in ("y", "weights"))
    return Rows(X, y, None if w is None else w.astype(float, copy=False), names, tags=part.get("tags"))


def _with_weights(weigh: Callable[[Block], Array], part: dict[str, Any]) -> dict[str, Any]:
    return part | {"weights": _rows_of(part).rowwise(weigh)}


def _with_responses(convert: Callable[[Array], Array], part: dict[str, Any]) -> dict[str, Any]:
    rows = _rows_of(part).with_responses(convert)
    return part | {"y": rows.y, "tags": rows.tags}


def _first_look(part: dict[str, Any], quota: int, seed: int) -> tuple[int, float, Rows]:
    rows = _rows_of(part)
    require_same_index(part)
    if rows.w is not None:
        require_weights(rows.w, f"weights (partition {seed})")
    return rows.n, rows.weight, rows.draw(quota, seed)


def _visit(visit: Any, merge: Any, origin: Array | None, part: dict[str, Any], start: int) -> Any:
    return replace(_rows_of(part), origin=origin, start=start).total(visit, merge)


def _call(work: Any, part: Any, start: int) -> Any:
    return work(part, start)


def _merge(merge: Any, *parts: Any) -> Any:
    with np.errstate(all="ignore"):
        return merge(list(parts))


def _token() -> str:
    return uuid4().hex
