"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import make_data

import lossform as lf
from lossform.sklearn import RANSACRegressor, Regressor, TheilSenRegressor


def exceptions(estimator):
    if not isinstance(estimator, RANSACRegressor):
        return {}
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": "an underdetermined fit to random subsets"
        for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [Regressor(), RANSACRegressor(), TheilSenRegressor(max_subsets=300)], expected_failed_checks=exceptions
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_grid_search_over_the_terms_parameters():
    X, y = make_data(200)
    pipeline = make_pipeline(StandardScaler(), Regressor(penalty=lf.Lasso(1.0) + lf.Ridge(1.0)))
    grid = {"regressor__loss__delta": [1.0, 100.0], "regressor__penalty__1__alpha": [0.1, 1e4]}
    best = GridSearchCV(pipeline, grid, scoring="neg_median_absolute_error").fit(X, y).best_estimator_[-1]
    expected = lf.fit(StandardScaler().fit_transform(X), y, lf.Huber(1.0), lf.Lasso(1.0) + lf.Ridge(0.1))
    np.testing.assert_allclose(best.coef_, expected.coef)
    assert Regressor().loss == lf.Huber()
    with pytest.raises(ValueError, match="no parameter"):
        Regressor().set_params(loss__tau=0.3)


@pytest.mark.parametrize("make", [Regressor, RANSACRegressor, TheilSenRegressor])
def test_constraints_survive_clone_and_pickle(make):
    X, y = make_data(100, 2)
    frame = pd.DataFrame(X, columns=["a", "b"])
    assert clone(make(constraints=lambda m: [m["a"] == 5])).fit(frame, y).coef_[0] == 5
    stored = pickle.loads(pickle.dumps(make(constraints=lf.Bounds({"a": 5}))))
    assert stored.fit(frame, y).coef_[0] >= 5
