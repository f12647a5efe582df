"""Cross-validation, with one measure of error for all candidates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lossform.calls import takes_formula
from lossform.data.arrays import Array
from lossform.data.inputs import read_labels, require_same_index
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import as_numbers, read_seed, require_count, require_flag
from lossform.data.rows import Rows
from lossform.errors import InputError
from lossform.model import Model
from lossform.progress import progress
from lossform.result import rows_used
from lossform.study.grids import STEPS, Candidates, read_candidates
from lossform.study.paths import follow
from lossform.study.scoring import Score, choose_score
from lossform.table import Table


class Tuning(Table):
    """Each candidate's held-out error, and its standard error over the folds.

    Attributes:
        best: The row with the least error.
        one_se: Of the rows within one standard error of that, the one with the largest α; of equals, as with a
            penalty or a constraint of your own, the one that fits all the data least closely.
        model: The chosen row's model.
        fit: That model fitted to all the data.
        errors: Candidates × folds.
    """

    def __init__(
        self,
        candidates: Candidates,
        errors: Array,
        score: Score,
        takes_one_se: bool,
        rows: Rows,
        how: Mapping[str, Any],
    ) -> None:
        (labels, models), columns = candidates, error_columns(errors)
        self.errors, self.best = errors, int(columns["error"].argmin())
        strength = np.array(list(map(_strength, models)))
        limit = columns["error"][self.best] + np.nan_to_num(columns["error_se"][self.best])
        is_close = columns["error"] <= limit
        strongest = np.flatnonzero(is_close & (strength == strength[is_close].max()))
        self.one_se = int(strongest[_largest_training_error([models[i] for i in strongest], rows, score, how)])
        self.model = models[self.one_se if takes_one_se else self.best]
        self.fit = next(follow([self.model.terms], rows, how))
        marks = {self.one_se: "1 se", self.best: "*"} if np.ptp(strength) or takes_one_se else {self.best: "*"}
        notes = [score.note, *_edge_notes(labels, self.best)]
        super().__init__({**labels, **columns, "best": [marks.get(i, "") for i in range(len(errors))]}, notes=notes)

    def aligned(self, kept: Array) -> "Tuning":
        self.fit = self.fit.aligned(kept)
        self.notes += (rows_used(int(kept.sum()), self.fit.dropped),)
        return self


def _strength(model: Model) -> float:
    """The sum of its penalties' multiples and α."""
    alphas = ((k, getattr(term, "alpha", 1.0)) for k, term in model.terms.penalties)
    return sum(k * float(as_numbers(alpha, "alpha").sum()) for k, alpha in alphas)


def _largest_training_error(models: list[Model], rows: Rows, score: Score, how: Mapping[str, Any]) -> int:
    """The place of the model that has it. Without penalties or constraints, the first."""
    if len(models) == 1 or not any(model.terms.penalty or model.terms.constraints for model in models):
        return 0
    fits, everyone = follow([model.terms for model in models], rows, how), np.flatnonzero(rows.whole.weights)
    return int(np.argmax([score.of(everyone, fit.residuals[everyone], rows.whole.weights[everyone]) for fit in fits]))


def _edge_notes(labels: Mapping[str, list[Any]], best: int) -> Iterator[str]:
    for name, values in labels.items():
        if name != "model" and len(set(values)) > 2 and values[best] in (min(values), max(values)):
            end = "least" if values[best] == min(values) else "largest"
            yield f"The best {name} is the {end} that was tried, at the edge of the grid; a better one may lie beyond."


@takes_formula
def tune(
    models: Any,
    X: Any,
    y: Any = None,
    folds: Any = 5,
    *,
    data: Any = None,
    weights: Any = None,
    groups: Any = None,
    score: Any = None,
    one_se: bool = False,
    steps: int = STEPS,
    standardize: bool = False,
    seed: int = 0,
    **how: Any,
) -> Tuning:
    """Choose among models by cross-validation, and fit the chosen one to all the data.

    Args:
        models: As for `path`: a list, a dict, or one model whose penalty has no alpha.
        folds: A number of shuffled folds, a scikit-learn splitter, or (train, test) pairs of row numbers.
        groups: One label per row. Each group stays in one fold; a splitter is given them.
        score: The error, from held-out residuals and their weights; lower is better. By default, the loss
            that the models share; if they differ in a symmetric loss, the mean of |r| without its largest fifth.
        one_se: Choose the strongest penalty within one standard error of the best.
        steps: As for `path`.
        standardize: Likewise.
        how: As for `Model.fit`.
    """
    if "over" in how:
        raise InputError("tune takes no over=. Give a dict with a model for each value, such as {k: model(k) for ...}.")
    rows = read_in_memory(X, y, weights, "tune")
    require_same_index({"X": X, "groups": groups})
    pairs, takes_one_se = read_folds(folds, rows, groups, seed), require_flag(one_se, "one_se")
    candidates = read_candidates(models, rows, steps, standardize, how)
    chosen, errors = held_out_errors(candidates.models, rows, pairs, score, how)
    return Tuning(candidates, errors, chosen, takes_one_se, rows, how)


def held_out_errors(
    models: Sequence[Model],
    rows: Rows,
    folds: list[tuple[Array, Array]],
    given_score: Any,
    how: Mapping[str, Any],
) -> tuple[Score, Array]:
    """The score, and the errors: models × folds. Each penalty is scaled by the fold's share of the weight."""
    declarations = [model.on(rows).declared for model in models]
    for declared in declarations:
        declared.require_alike("Cross-validation fits subsets of the rows")
    has_constants = any(declared.rowwise for declared in declarations)
    score = choose_score(given_score, models, rows)
    errors = np.empty((len(models), len(folds)))
    with progress(None, "folds", errors.size) as bar:
        for j, (train, test) in enumerate(folds):
            part = _by_weight(rows, train) if has_constants else rows.take(train)
            held = rows.block(test)
            share, w = part.weight / rows.weight, held.weights
            scaled = [
                model.terms._replace(penalty=model.terms.penalty and share * model.terms.penalty) for model in models
            ]
            for i, fit in enumerate(follow(scaled, part, how)):
                errors[i, j] = score.of(test, held.residuals(fit.theta), w)
                bar.update()
    if np.isnan(errors).any():
        raise InputError("The score gave NaN. Make it return a number for every fold.")
    return score, errors


def _by_weight(rows: Rows, chosen: Array) -> Rows:
    """The other rows get a weight of 0, so that each row keeps its place beside its own constants."""
    counts = np.bincount(chosen, minlength=rows.n).astype(float)
    return replace(rows, w=rows.whole.weigh(counts))


def error_columns(errors: Array) -> dict[str, Array]:
    count = errors.shape[1]
    spread = errors.std(axis=1, ddof=1) / np.sqrt(count) if count > 1 else np.full(len(errors), np.nan)
    return {"error": errors.mean(axis=1), "error_se": spread}


def read_folds(folds: Any, rows: Rows, groups: Any, seed: int) -> list[tuple[Array, Array]]:
    present = np.ones(rows.n, dtype=bool) if rows.w is None else rows.w > 0
    if hasattr(folds, "split") and not isinstance(folds, str):
        folds = folds.split(rows.X, rows.y, groups)
    elif groups is not None:
        labels, member = read_labels(groups, rows.n, "groups")
        count = require_count(folds, "With groups, folds", 2, len(labels))
        fold = (read_seed(seed).permutation(len(labels)) % count)[member]
        folds = ((fold != j, fold == j) for j in range(count))
    elif np.isscalar(folds) or folds is None:
        count, fold = require_count(folds, "folds", 2, present.sum()), np.full(rows.n, -1)
        fold[present] = read_seed(seed).permutation(present.sum()) % count
        folds = ((fold != j, fold == j) for j in range(count))
    try:
        numbers = [[np.arange(rows.n)[np.asarray(part)] for part in pair] for pair in folds]
        pairs = [(train[present[train]], test[present[test]]) for train, test in numbers]
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"The folds cannot be read ({error}). Give a number, (train, test) pairs, or a splitter and any groups=."
        ) from None
    if not pairs or not all(len(train) and len(test) for train, test in pairs):
        raise InputError("A fold has no rows to fit or none to test. Use fewer folds.")
    return pairs
