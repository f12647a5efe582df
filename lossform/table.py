"""The one table type of results: it reads well in a terminal and in a notebook."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from lossform.errors import InputError

SHOWN_ROWS = 60


class Table:
    """Named columns. `table["gap"]` is a column, `table[0]` is a row, and iteration gives rows as dicts."""

    def __init__(
        self, columns: Mapping[str, Sequence[Any] | np.ndarray], title: str = "", notes: Iterable[str] = ()
    ) -> None:
        self._columns = {name: list(values) for name, values in columns.items()}
        self.title, self.notes = title, tuple(notes)

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, int | np.integer):
            return {name: values[key] for name, values in self._columns.items()}
        if key not in self._columns:
            raise InputError(f"The table has no column {key!r}. Use a row's number, or one of {self.columns}.")
        values = self._columns[key]
        return np.array(values, dtype=None if all(isinstance(v, int | float | np.number) for v in values) else object)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[i] for i in range(len(self)))

    def to_pandas(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self._columns)

    def _shown(self) -> dict[str, list[Any]]:
        """The columns to print."""
        return self._columns

    def _printed_rows(self) -> Sequence[int]:
        return range(len(self))

    def _cell(self, column: str, value: Any) -> str:
        return _cell(value)

    def _cells(self) -> list[list[str]]:
        """The header and the rows as text; the middle of a long table is left out."""
        columns, half = self._shown(), SHOWN_ROWS // 2
        printed = self._printed_rows()
        shown = printed if len(printed) <= SHOWN_ROWS else [*printed[:half], None, *printed[-half:]]
        rows = [["…" if i is None else self._cell(name, values[i]) for name, values in columns.items()] for i in shown]
        return [[_cell(name) for name in columns], *rows]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        align = [
            str.ljust if any(isinstance(v, str) for v in values) else str.rjust for values in self._shown().values()
        ]
        lines = [
            "  ".join(pad(cell, width) for cell, width, pad in zip(row, widths, align, strict=True)).rstrip()
            for row in cells
        ]
        return "\n".join(filter(None, [self.title, *lines, *self.notes]))

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(["th"] + ["td"] * len(self), self._cells(), strict=False)
        ]
        caption = f"<caption>{escape(self.title)}</caption>" if self.title else ""
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{caption}{body}</table>" + "".join(f"<p>{escape(note)}</p>" for note in self.notes)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Rows as columns; an entry that a row lacks is NaN."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, np.nan) for row in rows] for name in names}


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        value = float(value)
        return "-" if np.isnan(value) else f"{value:.2g}" if 0 < abs(value) < 1e-12 else f"{value + 0.0:.6g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
