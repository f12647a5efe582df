"""What a fit returns."""

from dataclasses import dataclass, field, fields, replace
from html import escape
from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.data.formulas import design_of, with_gaps
from lossform.data.inputs import at_new_rows
from lossform.data.labels import column_numbers
from lossform.data.lazy import is_lazy, predict_lazily
from lossform.data.rows import Names
from lossform.table import Table
from lossform.terms.declaration import Terms
from lossform.terms.term import Own


@dataclass
class Effort:
    """What the backend did, before lossform's polish and check."""

    route: str = ""  # in words: how the fit was solved, and why
    solver: str = "native"
    status: str = ""  # the backend's own word, for the last problem that it was given
    gap: float = np.nan  # of its own answer to that problem
    iterations: int = 0
    polish_steps: int = 0
    solve_seconds: float = 0.0
    polish_seconds: float = 0.0
    passes: int = 0  # of the reduction loop, over all rows
    kept_rows: int = 0  # in the last problem


class Source(NamedTuple):
    """The model and the weights of a fit."""

    terms: Terms
    weights: Array | None
    start: Any = None  # the S-estimate that set the loss's scale, if one did


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """An immutable fit. It holds no X.

    Attributes:
        coef: One coefficient per column; with q outputs, p × q.
        intercept: 0.0 if the model has none; with q outputs, q numbers.
        objective: The loss plus the penalty, computed from the returned values.
        gap: How far the fit is from optimal, by lossform's own check. None if there was no check.
        violation: How far its worst constraint is broken, relative to the size of that constraint's terms.
        status: "optimal", "stationary" (a loss that is not convex), "time_limit",
            "unchecked" (integer variables) or "estimate" (Theil-Sen).
        solver: The backend that solved the last problem.
        iterations: The backend's iterations and the polish steps, over all rounds.
        seconds: Wall-clock time.
        residuals: y − prediction, for every row.
        duals: One for each CVXPY constraint, with CVXPY's signs: a list, or a dict if any has a name.
        variables: The values of the user's own CVXPY variables, by name.
        names: The column labels as X had them, or None if X had none.
        unidentified: The columns whose coefficients neither the data, a ridge nor a binding constraint determines.
        loss: The loss, with its scale resolved; a tuple, if several outputs each have their own.
        outputs: The labels of y's columns, if it has several.
        dropped: How many rows a formula left out for missing values. Their residuals are NaN.
        source: What `intervals` needs to know of how it was fitted.
        effort: What the backend itself did.
    """

    coef: Array
    intercept: Any
    objective: float
    gap: float | None
    violation: float
    status: str
    solver: str
    iterations: int
    seconds: float
    residuals: Any
    duals: Any
    variables: dict[str, Any]
    names: Names
    unidentified: tuple[Any, ...]
    loss: Any
    outputs: Names = None
    dropped: int = 0
    source: Source | None = None
    effort: Effort = field(default_factory=Effort)

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if type(value) is np.ndarray and value.flags.writeable:
                value.flags.writeable = False

    def __getitem__(self, column: Any) -> Any:
        picked = self.coef[column_numbers(column, len(self.coef), self.names)]
        return picked if np.ndim(picked) else float(picked)

    __iter__ = None  # indexing picks columns; it does not make a fit a sequence

    @property
    def theta(self) -> Array:
        """The intercept, then `coef`."""
        return np.concatenate([[self.intercept], self.coef])

    def predict(self, X: Any) -> Any:
        """Predictions at new rows. The columns of a data frame are matched by name. A formula takes raw rows."""
        if is_lazy(X) and not design_of(self.names):
            return predict_lazily(X, self.coef, self.intercept, self.names)
        return at_new_rows(lambda matrix: matrix @ self.coef + self.intercept, X, len(self.coef), self.names)

    def aligned(self, kept: Array) -> Any:
        """With a place for each row that a formula left out."""
        return replace(self, residuals=with_gaps(self.residuals, kept), dropped=int(np.count_nonzero(~kept)))

    def as_fields(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(Fit)}

    def __getstate__(self) -> dict[str, Any]:
        """A user's function may not pickle, so its description goes in its place."""
        own = any(isinstance(term, Own) for _, term in getattr(self.loss, "parts", ()))
        source = self.source if self.source and self.source.terms.is_built_in else None
        return {**vars(self), "loss": repr(self.loss) if own else self.loss, "source": source}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def _title(self) -> str:
        return "Fit"

    def _headline(self) -> list[str]:
        checked = "" if self.gap is None else f", gap {self.gap:.1e}"
        lines = [
            f"{self._title}: {self.loss}, {self.status}",
            f"objective {self.objective:.8g}{checked}, solver {self.solver}, {self.seconds:.3g} s",
        ]
        if self.dropped:
            lines.append(rows_used(len(self.residuals) - self.dropped, self.dropped))
        if isinstance(self.duals, dict) and (binding := [str(k) for k, v in self.duals.items() if binds(v)]):
            lines.append(f"binding: {', '.join(binding)}")
        if self.unidentified:
            columns = (str(column) if self.names else f"x{column}" for column in self.unidentified[:20])
            lines.append(f"not identified: {', '.join(columns)}")
        return lines

    def _table(self) -> Table:
        terms = ["(intercept)", *column_labels(self.names, len(self.coef))]
        if self.coef.ndim == 1:
            return Table({"term": terms, "coef": self.theta})
        labels = map(str, self.outputs) if self.outputs else (f"y{k}" for k in range(self.coef.shape[1]))
        return Table(
            {"" if "term" in (self.outputs or ()) else "term": terms, **dict(zip(labels, self.theta.T, strict=True))}
        )

    def __repr__(self) -> str:
        return "\n".join([*self._headline(), repr(self._table())])

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(escape, self._headline()))}</p>{self._table()._repr_html_()}"


def rows_used(count: int, dropped: int) -> str:
    return f"{count:,} rows used" + (f"; {dropped:,} left out for missing values" if dropped else "")


def binds(dual: Any) -> bool:
    return any(map(binds, dual)) if isinstance(dual, list) else bool(abs(dual).sum())


def column_labels(names: Names, p: int) -> list[str]:
    return [str(label) for label in names] if names else [f"x{j}" for j in range(p)]
