"""Labels, positions, masks and flags mean what they say, or are refused."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from support import make_data

import lossform as lf
from lossform.sklearn import Regressor

X, y = make_data(80, 3)
BY_POSITION = lf.fit(X, y, lf.L2(), constraints=lf.Bounds(upper=[None, -1, None])).coef
LABELS = [
    [2, 0, 1],
    [14, 15, 16],
    [0.5, 1.0, 2.0],
    ["a", 0, "c"],
    pd.MultiIndex.from_tuples([("x", 1), ("x", 2), ("z", 1)]),
    pd.date_range("2020-01-01", periods=3),
]


@pytest.mark.parametrize("labels", LABELS, ids=str)
def test_a_label_of_any_type_finds_its_column(labels):
    table, middle = pd.DataFrame(X, columns=labels), list(labels)[1]
    series = pd.Series([9, -1, 9], index=table.columns)[::-1]
    for rule in (lf.Bounds(upper={middle: -1}), lf.Bounds(upper=series), lambda m: m[middle] <= -1):
        fit = lf.fit(table, y, lf.L2(), constraints=rule)
        np.testing.assert_allclose(fit.coef, BY_POSITION)
    assert fit[middle] == fit[str(middle)] == -1 and fit.names == tuple(labels)
    np.testing.assert_allclose(fit.predict(table.iloc[:, ::-1]), fit.predict(X))
    np.testing.assert_allclose(fit.predict(table.iloc[0].iloc[::-1]), fit.predict(X[0]))
    assert str(middle) in repr(fit)


def test_an_estimator_takes_integer_labels_as_labels():
    table = pd.DataFrame(X, columns=[2, 0, 1])
    estimator = Regressor(lf.L2(), constraints=lf.Bounds(upper={0: -1})).fit(table, y)
    np.testing.assert_allclose(estimator.coef_, BY_POSITION)
    np.testing.assert_allclose(estimator.predict(table[[0, 1, 2]]), estimator.predict(X))


def test_a_position_serves_only_where_no_label_could_be_meant():
    assert lf.fit(pd.DataFrame(X, columns=["2019", "2020", "2021"]), y)[0] == lf.fit(X, y).coef[0]
    for labels in ([14, 15, 16], ["1", "2", "3"]):
        with pytest.raises(lf.InputError, match="label"):
            lf.fit(pd.DataFrame(X, columns=labels), y)[1]


def test_masks_pick_columns():
    table = pd.DataFrame(X, columns=list("abc"))
    for mask in ([False, True, False], table.columns == "b", pd.Series({"b": True, "a": False, "c": False})):
        fit = lf.fit(table, y, lf.L2(), constraints=lambda m, mask=mask: m[mask] <= -1)
        np.testing.assert_allclose(fit.coef, BY_POSITION)
        assert fit[mask].tolist() == [-1]
    expected = lf.fit(X, y, lf.L2(), lf.GroupLasso(40, [[0, 2], [1]])).coef
    for groups in (pd.Series({"b": "v", "a": "u", "c": "u"}), [table.columns != "b", table.columns == "b"]):
        np.testing.assert_allclose(lf.fit(table, y, lf.L2(), lf.GroupLasso(40, groups)).coef, expected)


@pytest.mark.parametrize(
    "work",
    [
        lambda: lf.Monotone("decreasing"),
        lambda: lf.fit(X, y, reduce="no"),
        lambda: lf.intervals(lf.Model(), X, y, counts="False"),
        lambda: lf.Bounds(lower=[True, False, True]),
        lambda: lf.Linear(np.eye(3), upper={2: 1, 1: 2, 0: 3}),
        lambda: lf.fit(X, y)[True],
        lambda: lf.fit(X, y)[[True, False]],
        lambda: lf.fit(X, y, penalty=lf.Lasso(pd.Series([1, 2, 3], index=[2, 1, 0]))),
        lambda: lf.fit(X, y, penalty=lf.GroupLasso(1, ["a", None, "a"])),
        lambda: lf.fit(pd.DataFrame(X, columns=[1, 2, 3]), y, penalty=lf.Lasso(pd.Series([1, 2, 3]))),
    ],
)
def test_what_could_be_misread_is_refused(work):
    with pytest.raises(lf.InputError):
        work()


def test_a_model_is_detached_from_the_users_arrays_but_not_from_parameters():
    alphas, upper, A, alpha = np.zeros(3), {1: -1.0}, np.ones((1, 3)), cp.Parameter(nonneg=True)
    model = lf.Model(lf.L2(), lf.Ridge(alphas) + lf.TotalVariation(alpha), [lf.Bounds(upper=upper), lf.Linear(A, -99)])
    alphas += 100
    A *= -1000
    upper[1], alpha.value = 9.0, 0.0
    np.testing.assert_allclose(model.fit(X, y).coef, BY_POSITION)
    alpha.value = 1e6
    np.testing.assert_allclose(model.fit(X, y).coef, -1)
