"""Each fast form against the CVXPY expression that defines it, and the reading of users' expressions."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import special
from support import LOSSES, assert_solves, by_cvxpy, make_data, theta

import lossform as lf
from lossform.terms.cones import polar, polar_derivative
from lossform.terms.program import Cones

R = np.concatenate([np.random.default_rng(0).normal(size=300) * np.geomspace(1e-3, 30, 300), [0.0]])
OWN = {
    "pinball": lambda r: cp.maximum(0.25 * r, -0.75 * r),
    "scalene": lambda r: cp.scalene(r - 0.3, 1, 2) + 4,
    "offset_kink": lambda r: cp.abs(r - 0.25) + cp.abs(r + 2) / 3,
    "berhu": lambda r: cp.abs(r) + cp.square(cp.pos(cp.abs(r) - 1)) / 2,
    "huber_of_dead_zone": lambda r: cp.huber(cp.pos(cp.abs(2 * r - 1) - 0.5), 3),
    "narrow_cap": lambda r: cp.maximum(cp.square(r), 10 * r - 24.99),
    "shifted_square": lambda r: cp.square(r - 1),
    "quartic": lambda r: r**4,
    "sixth": lambda r: (r / 5) ** 6,
    "near_l1": lambda r: cp.abs(r) ** 1.1,
    "one_sided_cusp": lambda r: cp.pos(cp.abs(r) - 0.5) ** 1.5,
    "linex": lambda r: cp.exp(r / 4) - r / 4,
    "exp_abs": lambda r: cp.exp(cp.abs(r) / 5),
    "softplus": lambda r: 0.8 * cp.logistic(3 * r) + 0.2 * cp.logistic(-3 * r),
    "pseudo_huber": lambda r: cp.norm(cp.vstack([r, np.ones(r.shape)]), axis=0),
    "stacked_lse": lambda r: cp.log_sum_exp(cp.vstack([r, -2 * r]), axis=0),
}
ROWWISE = {name: loss for name, loss in LOSSES.items() if "linf" not in name} | OWN


@pytest.mark.parametrize("name", ROWWISE)
def test_structure_equals_expression(name):
    loss = lf.Loss.of(ROWWISE[name])
    structure = loss.structure(len(R))
    value = structure.values(R)
    np.testing.assert_allclose(value, loss(cp.Constant(R)).value, rtol=1e-11, atol=1e-13)

    r, step = R[:-1], 1e-6 * np.abs(R[:-1])
    slope, curvature = structure.slopes(r), structure.curvatures(r, 1e-12)
    ahead, behind = (loss(cp.Constant(r + d)).value for d in (step, -step))
    np.testing.assert_allclose(slope, (ahead - behind) / (2 * step), rtol=1e-5, atol=1e-5)
    ahead, behind = (structure.slopes(r + d) for d in (step, -step))
    np.testing.assert_allclose(curvature, (ahead - behind) / (2 * step), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "loss, formula",
    [
        (lf.L2(), lambda r: r @ r / 2),
        (lf.Huber(0.7), lambda r: special.huber(0.7, r).sum()),
        (lf.Quantile(0.2), lambda r: (r * (0.2 - (r < 0))).sum()),
        (lf.Expectile(0.2), lambda r: (np.abs(0.2 - (r < 0)) * r**2).sum()),
        (lf.EpsilonInsensitive(0.5), lambda r: np.maximum(np.abs(r) - 0.5, 0).sum()),
        (lf.LogCosh(2.0), lambda r: 4 * np.log(np.cosh(r / 2)).sum()),
        (lf.LInf(), lambda r: np.abs(r).max()),
        (lf.SmoothLInf(0.5), lambda r: 0.5 * special.logsumexp(np.append(r, -r) / 0.5)),
    ],
)
def test_conventions(loss, formula):
    X, y = make_data()
    fit = lf.fit(
        X,
        y,
        loss,
        lf.Ridge(2.0) + lf.Lasso(1.0) + lf.TotalVariation(3.0) + lf.GroupLasso(0.5, ["a", "a", "b", "b"]),
    )
    b = fit.coef
    penalty = b @ b + np.abs(b).sum() + 3 * np.abs(np.diff(b)).sum() + 0.5 * (np.hypot(*b[:2]) + np.hypot(*b[2:]))
    assert fit.objective == pytest.approx(formula(y - X @ b - fit.intercept) + penalty, rel=1e-12)


@pytest.mark.parametrize("name", OWN)
def test_own_losses_are_solved_and_reduced(name):
    model = lf.Model(OWN[name], lf.Lasso(1.0), lf.Bounds(upper=1.5))
    X, y = make_data(80)
    assert_solves(model.fit(X, y), by_cvxpy(model, X, y))
    X, y = make_data(20_000)
    fit = model.fit(X, y.clip(-30, 30))
    assert fit.solver == "native" and fit.effort.kept_rows < 5000


@pytest.mark.parametrize(
    "scalar, rowwise",
    [
        (cp.norm1, lf.L1()),
        (lambda r: cp.sum_squares(r) / 2, lf.L2()),
        (lambda r: cp.norm2(r) ** 2, 2 * lf.L2()),
        (lambda r: 3 * cp.norm_inf(r), 3 * lf.LInf()),
        (lambda r: cp.sum(cp.huber(r, 1)) + cp.max(cp.abs(2 * r)), 2 * lf.Huber(1.0) + 2 * lf.LInf()),
    ],
)
def test_scalar_losses_count_as_their_rowwise_forms(scalar, rowwise):
    X, y = make_data()
    weights = np.arange(len(y)) % 4
    fit = lf.fit(X, y, scalar, weights=weights)
    np.testing.assert_allclose(theta(fit), theta(lf.fit(X, y, rowwise, weights=weights)), atol=1e-9)
    assert_solves(fit, by_cvxpy(lf.Model(scalar), X, y, weights))


SCALE = cp.Variable(name="scale", nonneg=True)
ROW_WEIGHTS = np.linspace(0.5, 2, 60)


@pytest.mark.parametrize(
    "model",
    [
        lf.Model(lambda r: cp.abs(cp.cumsum(r))),
        lf.Model(lambda r: cp.sum_largest(cp.abs(r), 5)),
        lf.Model(cp.norm2, lf.Lasso(0.5)),
        lf.Model(lambda r: cp.multiply(ROW_WEIGHTS, cp.abs(r))),
        lf.Model(lambda r: cp.huber(r, 1.35, SCALE) + SCALE),
        lf.Model(lambda r: cp.inv_pos(20 - cp.abs(r))),
        lf.Model(lf.L1(), constraints=lambda m: m.residuals[:3] == 0),
        lf.Model(lf.L2(), constraints=lambda m: cp.norm1(m.residuals) <= 103),
        lf.Model(lf.L2(), lambda m: -50 * cp.sum(cp.entr(m.coef)), lf.Simplex()),
        lf.Model(lf.L1(), lambda m: -cp.sum(cp.log(m.coef))),
        lf.Model(lf.L2(), lambda m: 30 * cp.normNuc(cp.reshape(m.coef, (2, 2), order="F"))),
        lf.Model(lf.Huber(1.0), lambda m: 9 * cp.pnorm(m.coef, 1.7, approx=False)),
        lf.Model(lf.L1(), lambda m: 5 * SCALE, lambda m: cp.abs(m.coef) <= SCALE),
        lf.Model(lf.L1(), constraints=lambda m: cp.SOC(m.intercept, m.coef)),
    ],
)
def test_terms_without_structure(model):
    X, y = make_data()
    built = by_cvxpy(model, X, y)
    for solver in ("auto", "clarabel", "scs"):
        SCALE.value = None
        fit = model.fit(X, y, solver=solver)
        assert SCALE.value is None
        assert_solves(fit, built)
        built = by_cvxpy(model, X, y)


def test_a_log_sum_exp_by_hand_is_the_smooth_peak():
    X, y = make_data(20_000)
    fit = lf.fit(X, y, lambda r: cp.log_sum_exp(cp.hstack([r, -r]) * 4) / 4)
    assert fit.solver == "native" and fit.objective == pytest.approx(lf.fit(X, y, lf.SmoothLInf(0.25)).objective)


def test_parameters_are_read_at_each_fit():
    X, y = make_data()
    delta, cap = cp.Parameter(nonneg=True), cp.Parameter()
    model = lf.Model(lambda r: cp.huber(r, delta) / 2, constraints=lambda m: m.coef <= cap)
    with pytest.raises(lf.InputError, match="without a value"):
        model.fit(X, y)
    for delta.value, cap.value in ((0.5, 1.0), (2.0, 0.25)):
        expected = lf.fit(X, y, lf.Huber(delta.value), constraints=lf.Bounds(upper=cap.value))
        np.testing.assert_allclose(model.fit(X, y).coef, expected.coef, atol=1e-9)


def test_integer_variables_come_back_unchecked():
    X, y = make_data()
    whole = cp.Variable(4, integer=True, name="whole")
    model = lf.Model(lf.L1(), constraints=lambda m: m.coef * 1000 == 1000 * whole)
    fit, built = model.fit(X, y * 3), model.build(X, y * 3)
    built.problem.solve("HIGHS")
    assert (fit.status, fit.gap) == ("unchecked", None)
    assert fit.objective == pytest.approx(built.problem.value, rel=1e-6)
    np.testing.assert_allclose(fit.coef, fit.variables["whole"], atol=1e-7)


@pytest.mark.parametrize("kind, size", [("soc", 4), ("exp", 3), ("power", 3), ("psd", 6)])
def test_cone_projections_split_a_point_orthogonally(kind, size):
    rng = np.random.default_rng(0)
    x, step = rng.normal(size=(500, size)), 1e-6 * rng.normal(size=(500, size))
    group = Cones(kind, np.zeros((500, size), int), rng.uniform(0.1, 0.9, 500) if kind == "power" else None)
    with np.errstate(all="ignore"):
        u, moved = polar(group, x), polar(group, x + step)
        np.testing.assert_allclose(polar(group, u), u, atol=1e-9)
        np.testing.assert_allclose(polar(group, x - u), 0, atol=1e-9)
        kappa, weights, vectors = polar_derivative(group, x)
    np.testing.assert_allclose((u * (x - u)).sum(axis=1), 0, atol=1e-10)
    predicted = kappa[:, None] * step + np.einsum("ij,ijk,ijl,il->ik", weights, vectors, vectors, step)
    np.testing.assert_allclose(moved - u, predicted, atol=1e-9)


ONE = np.array([2.0])


@pytest.mark.parametrize(
    "given, plain",
    [
        (lf.Model(lambda r: cp.huber(r, ONE)), lf.Model(2 * lf.Huber(2.0))),
        (lf.Model(lf.Huber(ONE), lf.Lasso(ONE)), lf.Model(lf.Huber(2.0), lf.Lasso(2.0))),
        (lf.Model(lambda r: cp.norm1(r) / ONE), lf.Model(lf.L1() / 2)),
        (lf.Model(lf.L2(), lambda m: cp.quad_over_lin(m.coef, ONE)), lf.Model(lf.L2(), lf.Ridge(1.0))),
        (lf.Model(lambda r: cp.perspective(cp.sum_squares(r), SCALE) + SCALE), lf.Model(lambda r: 2 * cp.norm2(r))),
    ],
)
def test_other_ways_to_write_a_model(given, plain):
    assert given.fit(*make_data()).objective == pytest.approx(plain.fit(*make_data()).objective, rel=1e-7)
