"""Random awkward problems against an independent answer: python benchmarks/campaign.py [COUNT [FIRST_SEED]]

Each problem is drawn in tame units, where CVXPY solves it reliably, and is then given to lossform and to
plain CVXPY in wild ones. The change of units is exact in floating point, so the tame answer is the answer.
In one problem in five the penalty and constraints are instead written in the wild units; there the
reference is the best feasible point that CVXPY finds under any of several scalings.
Nothing here uses lossform's own definitions or its certificate.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import sys
import warnings
from collections import Counter
from multiprocessing import Pool

import cvxpy as cp
import numpy as np
from tqdm import tqdm

import lossform as lf

# For a scale s of y: the lossform loss, the same by hand, and how it grows with s.
LOSSES = {
    "l2": (lambda s: lf.L2(), lambda r, s: cp.square(r) / 2, 2),
    "l1": (lambda s: lf.L1(), lambda r, s: cp.abs(r), 1),
    "huber": (lambda s: lf.Huber(s / 2), lambda r, s: cp.huber(r, s / 2) / 2, 2),
    "auto huber": (lambda s: lf.Huber(), None, 2),
    "quantile": (lambda s: lf.Quantile(0.9), lambda r, s: cp.abs(r) / 2 + 0.4 * r, 1),
    "linf": (lambda s: lf.LInf(), lambda r, s: cp.abs(r), 1),
    "expectile": (lambda s: lf.Expectile(0.75), lambda r, s: cp.square(r) / 4 + cp.square(cp.pos(r)) / 2, 2),
    "epsilon": (lambda s: lf.EpsilonInsensitive(s / 4), lambda r, s: cp.pos(cp.abs(r) - s / 4), 1),
    "logcosh": (lf.LogCosh, lambda r, s: s * s * (cp.logistic(2 * r / s) - r / s - np.log(2)), 2),
    "power": (lambda s: lambda r: cp.abs(r) ** 1.5, lambda r, s: cp.abs(r) ** 1.5, 1.5),
    "dead zone": (lambda s: lambda r: dead_zone(r, s), lambda r, s: dead_zone(r, s), 2),
    "norm": (lambda s: cp.norm2, None, 1),
}
STRICTLY_CONVEX = ("l2", "expectile", "power", "logcosh")
BOUNDED_SLOPE = ("l1", "huber", "quantile", "epsilon", "logcosh")
PENALTIES = ["none"] * 4 + ["ridge", "lasso", "elastic", "own", "own lasso", "own tv"]
CONSTRAINTS = ["none"] * 5 + ["bounds", "simplex", "monotone", "ball", "squares", "predict", "frontier"]


def dead_zone(r, s):
    return cp.square(cp.pos(cp.abs(r) - s / 2)) + s * cp.abs(r) / 8


def tame_data(rng):
    """Small dyadic numbers, with any of the usual degeneracies."""
    n = int(rng.choice([1, 2, 5, 12, 30, 100, 400, 2500], p=[0.02, 0.02, 0.08, 0.2, 0.3, 0.25, 0.09, 0.04]))
    p = int(rng.choice([1, 2, 3, 5, 8, 15]))

    def chance(probability):
        return rng.random() < probability

    if chance(0.004):
        n, p = 12_000, min(p, 5)
    elif chance(0.012):
        n, p = int(rng.choice([30, 100, 200])), 160

    X = rng.normal(size=(n, p)) + chance(0.3) * 3 * rng.normal(size=(n, 1))
    if chance(0.1):
        X = np.exp(X.clip(-4, 4))
    X = np.round(X * 64) / 64 if chance(0.8) else np.round(X)
    if chance(0.08):
        X = (rng.integers(0, 17, (n, 1)) / 8) ** np.arange(1, min(p, 5) + 1)
        p = X.shape[1]
    if chance(0.1):
        X[:, 0] = np.arange(n) == rng.integers(n)
    if chance(0.08):
        X[:, -1] = rng.integers(3)
    if chance(0.1) and p > 2:
        X[:, :3] = np.eye(3)[rng.integers(3, size=n)]
    if chance(0.1) and p > 1:
        X[:, -1] = X[:, 0] - (p > 2) * X[:, 1]
    y = X @ (np.round(rng.normal(size=p) * 8) / 8) + 1 + chance(0.9) * np.round(rng.standard_t(3, n) * 256) / 256
    y = np.round(y) if chance(0.15) else np.full(n, 3.0) if chance(0.04) else y * (rng.random(n) > 0.6 * chance(0.08))
    rows = rng.integers(max(n // 4, 1), size=n) if chance(0.1) else y.argsort() if chance(0.1) else np.arange(n)
    w = np.ones(n)
    if chance(0.25):
        w = rng.integers(0, 4, n).astype(float)
    elif chance(0.15):
        w = 2.0 ** rng.integers(-10, 11, n) * (rng.random(n) > 0.1)
    elif chance(0.05):
        w[rng.integers(n)] = 2.0 ** rng.choice([-60, -20, 14])
    w[0] = max(w[0], 1)
    return X[rows], y[rows], w


class Problem:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.X, self.y, self.w = tame_data(rng)
        n, p = self.X.shape
        self.loss, self.penalty, self.constraint = (
            str(rng.choice(list(kinds))) for kinds in (LOSSES, PENALTIES, CONSTRAINTS)
        )
        if self.loss == "norm":  # it takes no weights
            self.w = np.ones(n)
        self.intercept = bool(rng.random() < 0.9) or self.constraint == "frontier"
        wild = rng.random(5) < [0.6, 0.5, 0.3, 0.3, 0.2]
        self.units = 2.0 ** (rng.integers(-40, 50, p) * wild[0])
        self.s = 2.0 ** (2 * rng.integers(-20, 21) * wild[1])
        self.weight_unit = 2.0 ** (rng.integers(-40, 41) * wild[2] * (self.loss != "norm"))
        offsets = 2.0 ** rng.integers(5, 28, p + 1) * (rng.random(p + 1) < 0.5) * (wild[3] and self.intercept)
        self.y_offset, self.offsets = offsets[0], offsets[1:]
        # The terms see coef·factors: the tame coefficients, or the wild ones as they are.
        self.as_given = bool(wild[4]) and self.loss != "auto huber"
        self.factors = np.ones(p) if self.as_given else self.units / self.s
        self.alpha = 2.0 ** rng.integers(-6, 5)
        self.far_y = self.y.copy()
        if (
            self.loss in BOUNDED_SLOPE
            and self.constraint != "frontier"
            and n >= 30 * p
            and rng.random() < 0.4
            and not self.as_given
        ):
            row = np.abs(self.X).sum(axis=1).argsort()[n // 2]
            self.w[row], self.y[row], self.far_y[row] = (
                self.w.min() or 1.0,
                4096.0,
                10.0 ** rng.integers(6, 16),
            )
        self.delta = None

    def wild_data(self):
        return (
            (self.X + self.offsets) * self.units,
            (self.far_y + self.y_offset) * self.s,
            self.w * self.weight_unit,
        )

    def cost(self, b):
        ridge, lasso = cp.sum_squares(b) / 2, cp.norm1(b)
        costs = {"none": 0, "ridge": ridge, "lasso": lasso, "elastic": ridge + lasso, "own": cp.norm2(b)}
        costs |= {"own lasso": lasso, "own tv": cp.tv(b) if b.size > 1 else lasso}
        return self.alpha * costs[self.penalty]

    def rules(self, b, first_prediction, r):
        return {
            "none": lambda: [],
            "bounds": lambda: [b >= 0, b <= 1],
            "simplex": lambda: [b >= 0, cp.sum(b) == 1],
            "monotone": lambda: [cp.diff(b) >= 0] if b.size > 1 else [],
            "ball": lambda: [cp.norm2(b) <= 0.5],
            "squares": lambda: [cp.sum_squares(b) <= 0.25],
            "predict": lambda: [first_prediction <= -1] if self.intercept else [],
            "frontier": lambda: [r <= 0],
        }[self.constraint]()

    def total(self, r, w, s):
        if self.loss == "norm":
            return cp.norm2(r)
        loss = LOSSES[self.loss][1] or (lambda r, s: cp.huber(r, s * self.delta) / 2 if self.delta else cp.abs(r))
        return cp.max(cp.multiply(w, cp.abs(r))) if self.loss == "linf" else w @ loss(r, s)

    def tame(self, coef, intercept):
        """The objective and constraints in tame units."""
        r, b = self.y - self.X @ coef - intercept, cp.multiply(self.factors * self.s / self.units, coef)
        return self.total(r, self.w, 1.0) + self.cost(b), self.rules(b, self.X[0] @ coef + intercept, r[self.w > 0])

    @property
    def cost_unit(self):
        return self.weight_unit * self.s ** LOSSES[self.loss][2]

    def by_lossform(self, solver):
        X, y, w = self.wild_data()
        k, f = self.alpha * self.cost_unit, self.factors
        ridge, lasso = lf.Ridge(k * f**2), lf.Lasso(k * f)
        penalty = {"none": None, "ridge": ridge, "lasso": lasso, "elastic": ridge + lasso}.get(
            self.penalty, lambda m: self.cost_unit * self.cost(cp.multiply(f, m.coef))
        )
        constraints = {
            "none": None,
            "bounds": lf.Bounds(0, 1 / f),
            "simplex": [lf.Bounds(0), lf.Linear(f, 1, 1)],
        }.get(
            self.constraint,
            lambda m: self.rules(cp.multiply(f, m.coef), m.predict(X[:1]) / self.s - self.y_offset, m.residuals),
        )
        w = None if self.loss == "norm" else w
        fit = lf.fit(X, y, LOSSES[self.loss][0](self.s), penalty, constraints, self.intercept, weights=w, solver=solver)
        if self.loss == "auto huber":
            self.delta = getattr(fit.loss, "delta", 0.0) / self.s
            self.alpha *= 1.0 if self.delta else self.s  # the L1 fit grows as s, and keeps the penalty
            sizes, order = np.abs(fit.residuals) / self.s, np.argsort(np.abs(fit.residuals))
            middle = sizes[order][
                np.searchsorted(self.w[order].cumsum(), self.w.sum() / 2 * np.array([1 - 1e-12, 1 + 1e-12]))
            ]
            if self.delta and not np.isclose(self.delta, 1.345 * middle.mean() / 0.67449, rtol=1e-5, atol=1e-11):
                return fit.coef * np.nan, np.nan
        return fit.coef, fit.intercept

    def by_plain_cvxpy(self):
        X, y, w = self.wild_data()
        coef, intercept = cp.Variable(X.shape[1]), cp.Variable() if self.intercept else cp.Constant(0.0)
        r, b = y - X @ coef - intercept, cp.multiply(self.factors, coef)
        cost = self.total(r, w, self.s) + self.cost_unit * self.cost(b)
        problem = cp.Problem(
            cp.Minimize(cost), self.rules(b, (X[0] @ coef + intercept) / self.s - self.y_offset, r[w > 0])
        )
        problem.solve()
        if problem.status != "optimal":
            raise cp.SolverError(problem.status)
        return coef.value, intercept.value

    def measure(self, coef, intercept):
        """The tame objective, and whether the constraints hold."""
        cost, rules = self.tame(cp.Constant(coef), cp.Constant(intercept))
        given = np.abs(coef * self.factors * self.s / self.units).max()
        size = (
            self.rounding(coef) * 1e6 + 1 + np.abs(self.y).max()
            if self.constraint in ("predict", "frontier")
            else given
        )
        floor = (
            1e-6 * (self.factors * self.s / self.units).min()
            if self.constraint == "monotone"
            else 1.0 * (self.constraint != "bounds")
        )
        return cost.value, all(np.max(rule.violation()) <= 1e-6 * (size + floor) for rule in rules)

    def rounding(self, coef):
        """Of one residual: the wild intercept cannot be stored more exactly than this."""
        return 4e-16 * (
            (self.offsets + np.abs(self.X).max(axis=0)) @ np.abs(coef) + self.y_offset + np.abs(self.y).max()
        )

    def scalings(self):
        """Sizes that the tame coefficients may have."""
        wild = self.units / self.s
        if not self.as_given:
            return [1.0]
        # In an ordering, a coefficient is hemmed in by the smallest one on each side of it.
        left, right = np.minimum.accumulate(1 / wild), np.minimum.accumulate(1 / wild[::-1])[::-1]
        return [1.0, wild, np.minimum(wild, 1.0), *[np.maximum(left, right) * wild] * (self.constraint == "monotone")]

    def repaired(self, coef, intercept):
        """A point near CVXPY's that meets the constraints to rounding, and not only to its tolerance."""
        factors = self.factors * self.s / self.units
        b, finest = coef * factors, factors.argmin()
        if self.constraint in ("bounds", "simplex"):
            b = b.clip(0, 1) / (b.clip(0, 1).sum() if self.constraint == "simplex" else 1.0)
        elif self.constraint in ("ball", "squares"):
            b = b / max(2 * np.linalg.norm(b), 1.0)
        elif self.constraint == "monotone":
            b = np.append(np.minimum.accumulate(b[finest::-1])[:0:-1], np.maximum.accumulate(b[finest:]))
        coef = b / factors
        if self.constraint == "frontier":
            intercept += max((self.y - self.X @ coef - intercept)[self.w > 0].max(), 0.0)
        elif self.constraint == "predict" and self.intercept:
            intercept = min(intercept, -1 - self.X[0] @ coef)
        return coef, intercept

    def reference(self):
        best = np.inf, None
        for scale in self.scalings():
            z, intercept = cp.Variable(len(self.units)), cp.Variable() if self.intercept else cp.Constant(0.0)
            cost, rules = self.tame(cp.multiply(scale, z), intercept)
            if self.constraint == "monotone" and rules:  # with rows of size 1
                sizes = scale * self.factors * self.s / self.units
                rules = [rules[0].expr / np.maximum(sizes[1:], sizes[:-1]) <= 0]
            try:
                cp.Problem(cp.Minimize(cost), rules).solve(
                    "CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11, accept_unknown=True
                )
                point = self.repaired(scale * z.value, float(intercept.value))
            except (cp.SolverError, TypeError):
                continue
            value, feasible = self.measure(*point)
            if feasible and value < best[0]:
                best = value, point
        return best

    def judge(self, answer, reference):
        best, point = reference
        if point is None or (self.y - self.X @ point[0] - point[1])[self.far_y != self.y].min(initial=99) < 99:
            return "no reference"  # or the outlier is not clear of the fit, so its size matters
        if not np.isfinite(answer[0]).all():
            return "wrong"
        coef = answer[0] * self.units / self.s
        intercept = float(np.longdouble(answer[1]) / self.s - self.y_offset + self.offsets.astype(np.longdouble) @ coef)
        value, feasible = self.measure(coef, intercept)
        noise = (
            10
            * self.rounding(point[0])
            * self.w.sum()
            * (1 + np.abs(self.y - self.X @ point[0] - point[1]).clip(max=1e9).mean())
        )
        outlier = 0.4 * 4096 * self.w[self.far_y != self.y].sum()  # leave most of its constant out of the tolerance
        if not (feasible and value <= best + 1e-6 * abs(best - outlier) + noise + 1e-9):
            return "wrong"
        # The reference's own coefficients are good to about the root of its tolerance, so the lower point wins.
        is_off = np.abs(coef - point[0]).max() > 1e-4 * (1 + np.abs(point[0]).max())
        return "wrong" if self.is_unique and is_off and value > best + noise else "right"

    @property
    def is_unique(self):
        """Whether a strictly convex loss and well conditioned columns fix the coefficients."""
        Z = np.column_stack([np.ones(len(self.y)), self.X]) * np.sqrt(self.w)[:, None]
        return self.loss in STRICTLY_CONVEX and len(Z) > Z.shape[1] and np.linalg.cond(Z) < 1e3

    @property
    def is_extreme(self):
        """Whether terms treat alike coefficients, or the rows have weights, that are over 1e12 apart."""
        sizes = self.factors * self.s / self.units
        has_terms = self.penalty != "none" or self.constraint != "none"
        return (has_terms and sizes.max() > 1e12 * sizes.min()) or self.w.max() > 1e12 * self.w[self.w > 0].min()


def trial(seed, solver="auto"):
    warnings.simplefilter("ignore")
    problem, answers = Problem(seed), {}
    for name, work in (("lossform", lambda: problem.by_lossform(solver)), ("CVXPY", problem.by_plain_cvxpy)):
        try:
            answers[name] = work()
        except Exception as error:
            answers[name] = repr(error)
    reference = problem.reference()
    verdicts = {
        name: "failed" if isinstance(answer, str) else problem.judge(answer, reference)
        for name, answer in answers.items()
    }
    if verdicts["lossform"] in ("wrong", "failed"):
        kind = f"{problem.X.shape} {problem.loss}, {problem.penalty}, {problem.constraint}"
        why = answers["lossform"][:130] if verdicts["lossform"] == "failed" else ""
        print(f"seed {seed}: {verdicts['lossform']}: {kind}{', extreme' * bool(problem.is_extreme)} {why}", flush=True)
    return verdicts | {"is_extreme": problem.is_extreme}


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), *(10_000, 0)[len(sys.argv) - 1 :]]
    with Pool() as pool:
        results = list(tqdm(pool.imap_unordered(trial, range(first, first + count), 10), total=count, disable=None))
    print('| | Right | Wrong, called "optimal" | Failed | No reference |\n|---|---|---|---|---|')
    for is_extreme, kind in ((False, "ordinary"), (True, "extreme")):
        for name in ("lossform", "CVXPY"):
            tally = Counter(verdicts[name] for verdicts in results if verdicts["is_extreme"] == is_extreme)
            counts = " | ".join(f"{tally[key]:,}" for key in ("right", "wrong", "failed", "no reference"))
            print(f"| {name}, {kind} | {counts} |")
