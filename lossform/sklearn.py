"""scikit-learn estimators. Each is a thin wrapper: `fit_` holds lossform's own result."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from lossform.combinatorial.consensus import ransac
from lossform.combinatorial.medians import theil_sen
from lossform.data.arrays import Array
from lossform.data.inputs import Named, require_same_index
from lossform.data.labels import pick_columns
from lossform.data.rows import Names
from lossform.errors import InputError
from lossform.model import Model
from lossform.terms.losses import L2, Huber
from lossform.terms.term import Sum

__all__ = ["RANSACRegressor", "Regressor", "TheilSenRegressor"]

TERMS = ("loss", "penalty", "constraints")


class _Estimator(RegressorMixin, BaseEstimator):
    """Each subclass spells out its own signature, because scikit-learn reads the parameters from it."""

    def __init__(
        self,
        loss: Any,
        penalty: Any,
        constraints: Any,
        fit_intercept: bool,
        solver: str,
        tol: float,
        time_limit: float | None,
    ) -> None:
        self.loss, self.penalty, self.constraints, self.fit_intercept = loss, penalty, constraints, fit_intercept
        self.solver, self.tol, self.time_limit = solver, tol, time_limit

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, also the terms' own parameters, such as `loss__delta`, or `penalty__0__alpha` in a sum."""
        params = super().get_params(deep=False)
        for name in TERMS * deep:
            params |= _nested(name, params[name])
        return params

    def set_params(self, **params: Any) -> Self:
        """Terms are immutable, so setting `loss__delta` replaces the loss."""
        nested = {key: params.pop(key) for key in list(params) if key.partition("__")[0] in TERMS and "__" in key}
        super().set_params(**params)
        for key, value in nested.items():
            if key not in self.get_params():
                raise InputError(f"{self!r} has no parameter {key!r}. Use one of {list(self.get_params())}.")
            name, *path = key.split("__")
            setattr(self, name, _changed(getattr(self, name), path, value))
        return self

    def _fit(self, X: Any, y: Any, method: Callable[..., Any], weights: Any = None, least_rows: int = 1) -> Self:
        require_same_index({"X": X, "y": y, "sample_weight": weights})
        names = _labels(X)
        # lossform finds NaN during its first pass, which saves scikit-learn's pass for it.
        X, y = validate_data(
            self,
            X,
            y,
            accept_sparse="csr",
            y_numeric=True,
            multi_output=self.__sklearn_tags__().target_tags.multi_output,
            ensure_all_finite=False,
            ensure_min_samples=least_rows,
        )
        model = Model(self.loss, self.penalty, self.constraints, self.fit_intercept)
        self.fit_ = method(Named(X, names), y, model)
        self.coef_, self.intercept_ = self.fit_.coef.T.copy(), self.fit_.intercept
        return self

    def _how(self, *names: str) -> dict[str, Any]:
        how = {name: getattr(self, name) for name in ("solver", "tol", "time_limit", *names)}
        if hasattr(self, "random_state"):
            state = self.random_state
            how["seed"] = state if isinstance(state, int | np.integer) else check_random_state(state).randint(2**31 - 1)
        return how

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        values, labels = validate_data(self, X, accept_sparse="csr", reset=False), _labels(X)
        if labels and self.fit_.names and labels != self.fit_.names:  # scikit-learn checks only labels that are text
            values = values[:, pick_columns(list(labels), self.fit_.names, "X")]
        return values @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = not isinstance(self, TheilSenRegressor)
        return tags


class Regressor(_Estimator):
    """A `Model` as an estimator. The parameters are those of `Model` and `Model.fit`."""

    def __init__(
        self,
        loss: Any = Huber(),
        penalty: Any = None,
        constraints: Any = None,
        *,
        fit_intercept: bool = True,
        solver: str = "auto",
        tol: float = 1e-7,
        time_limit: float | None = None,
    ) -> None:
        super().__init__(loss, penalty, constraints, fit_intercept, solver, tol, time_limit)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, lambda X, y, model: model.fit(X, y, weights=sample_weight, **self._how()), sample_weight)


class RANSACRegressor(_Estimator):
    """`ransac` as an estimator. After a fit, `inlier_mask_` marks the inliers."""

    def __init__(
        self,
        loss: Any = L2(),
        penalty: Any = None,
        constraints: Any = None,
        *,
        fit_intercept: bool = True,
        threshold: float | None = None,
        min_samples: int | None = None,
        max_trials: int | None = None,
        confidence: float = 0.99,
        random_state: Any = 0,
        solver: str = "auto",
        tol: float = 1e-7,
        time_limit: float | None = None,
    ) -> None:
        super().__init__(loss, penalty, constraints, fit_intercept, solver, tol, time_limit)
        self.threshold, self.min_samples, self.max_trials, self.confidence = (
            threshold,
            min_samples,
            max_trials,
            confidence,
        )
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        how = self._how("threshold", "min_samples", "max_trials", "confidence")
        self._fit(X, y, lambda X, y, model: ransac(X, y, model, weights=sample_weight, **how), sample_weight)
        self.inlier_mask_, self.n_trials_ = self.fit_.inliers, self.fit_.trials
        return self


class TheilSenRegressor(_Estimator):
    """`theil_sen` as an estimator."""

    def __init__(
        self,
        loss: Any = L2(),
        penalty: Any = None,
        constraints: Any = None,
        *,
        fit_intercept: bool = True,
        subset_size: int | None = None,
        max_subsets: int = 10_000,
        random_state: Any = 0,
        solver: str = "auto",
        tol: float = 1e-7,
        time_limit: float | None = None,
    ) -> None:
        super().__init__(loss, penalty, constraints, fit_intercept, solver, tol, time_limit)
        self.subset_size, self.max_subsets, self.random_state = subset_size, max_subsets, random_state

    def fit(self, X: Any, y: Any) -> Self:
        how = self._how("subset_size", "max_subsets")
        return self._fit(X, y, lambda X, y, model: theil_sen(X, y, model, **how), least_rows=2)


def _labels(X: Any) -> Names:
    frame = nw.from_native(X, pass_through=True, eager_only=True)
    return tuple(frame.columns) if isinstance(frame, nw.DataFrame) else None


def _members(term: Any) -> dict[str, Any]:
    """What a term is made of, by name or by position."""
    if isinstance(term, Sum | list | tuple):
        listed = [part for _, part in term.parts] if isinstance(term, Sum) else term
        return {str(i): part for i, part in enumerate(listed) if callable(part)}
    return {entry.name: getattr(term, entry.name) for entry in fields(term)} if is_dataclass(term) else {}


def _nested(prefix: str, term: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in _members(term).items():
        found |= {f"{prefix}__{name}": value} | _nested(f"{prefix}__{name}", value)
    return found


def _changed(term: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    name, new = path[0], _changed(_members(term)[path[0]], path[1:], value)
    if isinstance(term, Sum):
        return replace(
            term, terms=tuple((k, new if str(i) == name else part) for i, (k, part) in enumerate(term.parts))
        )
    if isinstance(term, list | tuple):
        return [new if str(i) == name else part for i, part in enumerate(term)]
    return replace(term, **{name: new})
