"""A formula and a table serve wherever X and y do."""

import pickle

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import real_data

import lossform as lf

FORMULA = "np.log(wage) ~ bs(age, df=4) + C(region) + union:educ"
GAPS = [3, 7, 9]


@pytest.fixture
def table():
    rng, n = np.random.default_rng(0), 200
    table = pd.DataFrame(
        {
            "age": rng.uniform(18, 65, n),
            "region": rng.choice(["east", "north", "south"], n),
            "union": rng.random(n) < 0.4,
            "educ": rng.integers(8, 20, n),
            "firm": rng.integers(25, size=n),
            "hours": rng.uniform(1, 2, n),
        },
        index=rng.permutation(n) + 50,
    )
    table["wage"] = np.exp(0.02 * table.age + 0.3 * (table.region == "south") + 0.2 * rng.standard_t(3, n))
    table.iloc[GAPS[:2], 0], table.iloc[GAPS[2], 1] = np.nan, None
    return table


def test_least_squares_equals_statsmodels(table):
    formula = "np.log(wage) ~ age * region + I(educ**2)"
    expected, fit = smf.wls(formula, table, weights=table.hours).fit(), lf.fit(formula, table, lf.L2(), weights="hours")
    np.testing.assert_allclose([fit[name] for name in expected.params.index[1:]], expected.params[1:], rtol=1e-8)
    np.testing.assert_allclose(fit.predict(table), expected.predict(table), rtol=1e-9)
    assert fit.dropped == 3 and "197 rows used; 3 left out" in repr(fit)
    np.testing.assert_allclose(fit.residuals, np.log(table.wage) - fit.predict(table), atol=1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda table: pl.from_pandas(table).with_columns(pl.col("age").fill_null(np.nan)),
        lambda table: pl.from_pandas(table).with_columns(pl.col("region").cast(pl.Categorical)),
        lambda table: table.convert_dtypes(),
        lambda table: table.astype(object),
        lambda table: table.assign(region=pd.Categorical(table.region, ["abroad", "east", "north", "south"])),
        lambda table: table.to_dict("list"),
    ],
)
def test_tables_as_users_hold_them_give_one_fit(table, convert):
    fit, other = lf.fit(FORMULA, table), lf.fit(FORMULA, data=convert(table))
    assert other.names == fit.names
    np.testing.assert_allclose(other.predict(convert(table)), fit.predict(table), rtol=1e-9)


MODEL = lf.Model(lf.L1())
TOOLS = {
    "ransac": lf.ransac,
    "theil_sen": lf.theil_sen,
    "lts": lf.lts,
    "mm": lf.mm,
    "path": lambda *data: lf.path([MODEL], *data).fits[0],
    "tune": lambda *data: lf.tune([MODEL], *data).fit,
    "quantiles": lambda *data: lf.quantiles(*data, [0.3, 0.5]).fits[0],
    "intervals": lambda *data: lf.intervals(MODEL, *data).fit,
    "compare": lambda *data: lf.compare({"median": MODEL}, *data).fits[0],
}


@pytest.mark.parametrize("name", TOOLS)
def test_every_tool_equals_its_fit_to_arrays(table, name):
    complete = table.dropna(subset="age")
    fit, expected = TOOLS[name]("wage ~ age + educ", table), TOOLS[name](complete[["age", "educ"]], complete.wage)
    np.testing.assert_allclose(fit.theta, expected.theta, rtol=1e-8)
    assert np.flatnonzero(np.isnan(fit.residuals)).tolist() == GAPS[:2] and fit.dropped == 2
    assert len(getattr(fit, "inliers", table)) == len(table)


def test_groups_and_folds_follow_the_users_rows(table):
    found = lf.by_group(MODEL, "wage ~ age", table, "region")
    assert [len(fit.residuals) for fit in found.fits] == table.groupby("region").size().tolist()
    tuned = lf.tune([MODEL], "wage ~ age", table, [(np.arange(100), np.arange(100, 200))])
    errors = table.wage.iloc[100:] - MODEL.fit("wage ~ age", table.iloc[:100]).predict(table.iloc[100:])
    assert tuned["error"][0] == pytest.approx(errors.abs().mean())


def test_the_formula_decides_the_intercept(table):
    fit = lf.fit("wage ~ 0 + region", table, lf.L2())
    assert fit.intercept == 0 and fit.coef == pytest.approx(table.groupby("region").wage.mean().to_numpy())
    assert lf.fit("wage ~ 1", table, lf.L2()).intercept == pytest.approx(table.wage.mean())


def test_terms_and_raw_rows_in_constraints_and_penalties(table):
    ages = {"age": np.linspace(20, 60, 30), "region": "east", "union": False, "educ": 12}
    rules = [lambda m: cp.diff(m.predict(ages)) <= 0, lf.Bounds(upper={"region": 0.1})]
    fit = lf.fit(FORMULA, table, constraints=rules)
    assert np.diff(fit.predict(ages)).max() < 1e-12 and fit["region"].max() == 0.1
    assert not lf.fit(FORMULA, table, constraints=lambda m: m["bs(age,df=4)"] == 0)["age"].any()
    grouped = lf.fit(FORMULA, table, penalty=lf.GroupLasso(1e3, ["region"]))
    assert not grouped["C(region)"].any() and grouped["age"].all()


def test_a_factor_with_thousands_of_levels_stays_sparse():
    rng, unit = np.random.default_rng(0), np.arange(1500).repeat(4)
    x = rng.normal(size=6000) + rng.normal(size=1500)[unit]
    panel = pd.DataFrame({"unit": unit, "x": x, "y": x + rng.normal(size=1500)[unit] + rng.normal(size=6000)})
    found = lf.intervals(lf.Model(lf.L2()), "y ~ x + C(unit)", panel, cluster="unit")
    within = panel - panel.groupby("unit").transform("mean")
    expected = smf.ols("y ~ x", within[["x", "y"]]).fit(cov_type="cluster", cov_kwds={"groups": unit})
    assert "sparse" in found.fit.effort.route and found.method == "cluster sandwich"
    assert [found.fit["x"], found.se[0]] == pytest.approx([expected.params.x, expected.bse.x], rel=1e-6)
    assert np.isnan(found.se[1:]).all() and found.test("x", 1.0).p > 0.01


def test_the_callers_functions_serve_and_the_fit_pickles(table):
    knots = [30, 45]  # noqa: F841
    cube = lambda x: x**3  # noqa: E731, F841
    fit = lf.fit("wage ~ bs(age, knots=knots) + center(educ) + cube(hours)", table)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(table.head(3)), fit.predict(table)[:3])


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ np.log(`1 / 0`) + `print('run')`"])
def test_a_columns_name_is_never_run(formula, capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(1, 2, (30, 3)), columns=["y", "1 / 0", "print('run')"])
    assert np.isfinite(lf.fit(formula, table).predict(table)).all() and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: lf.fit(FORMULA, t).predict(t.assign(region="mars")), "'region' has the level 'mars'"),
        (lambda t: lf.fit("wage ~ C(firm)", t).predict({"firm": 99}), "'firm' has the level 99"),
        (lambda t: lf.fit(FORMULA, t).predict(t.assign(age=99)), "extrapolation"),
        (lambda t: lf.fit("wage ~ np.log(age)", t).predict(np.ones(3)), "needs a table"),
        (lambda t: lf.fit("wage ~ np.log(educ - 8)", t), "-inf in row .* educ = 8"),
        (
            lambda t: lf.fit("wage ~ educ", t.assign(educ=t.educ.astype(str))),
            "'educ' holds numbers as text, such as '1",
        ),
        (lambda t: lf.fit("wage ~ educ", t.assign(educ=["?", *t.educ[1:]])), r"such as '\?'"),
        (lambda t: lf.fit("wage ~ tenure", t), "column 'tenure'"),
        (lambda t: lf.fit("wage ~ I(age - age.mean())", t).predict(t.head()), "whole column"),
        (lambda t: lf.fit("wage ~ educ", t).predict({"educ": "12"}), "'educ' holds text"),
        (lambda t: lf.fit("wage", t), "one response"),
        (lambda t: lf.fit(t[["age", "region"]], t.wage), r"y ~ age \+ C\(region\)"),
    ],
)
def test_bad_input_is_named(table, call, message):
    with pytest.raises(lf.InputError, match=message):
        call(table)


def test_pictures(table):
    summary = lf.intervals(lf.Model(), FORMULA, table)
    (curve,) = lf.plot.fit(summary, table, column="age").lines
    typical = {"region": table.region.mode()[0], "union": False, "educ": table.dropna().educ.median()}
    np.testing.assert_allclose(curve.get_ydata(), summary.fit.predict({"age": curve.get_xdata(), **typical}))
    fan = lf.intervals(lf.quantiles("wage ~ age + region", table, [0.3, 0.5, 0.7]), "wage ~ age + region", table)
    assert [ax.get_title() for ax in lf.plot.coefficients(fan, "region")] == ["region[T.north]", "region[T.south]"]
    X, y = real_data("hbk")  # rows 0 to 9 are bad leverage points, and 10 to 13 good ones
    ordinary, outliers = (points.get_offsets() for points in lf.plot.outlier_map(lf.mm(X, y), X).collections)
    assert len(outliers) == 10 and outliers[:, 0].min() > 20 and np.count_nonzero(ordinary[:, 0] > 3.1) == 4
    plt.close("all")


def test_a_joint_test_does_not_depend_on_the_basis(table):
    tests = [
        lf.intervals(lf.Model(), f"wage ~ {curve}", table).test("age") for curve in ("bs(age, df=3)", "poly(age, 3)")
    ]
    assert tests[0].p == pytest.approx(tests[1].p, rel=1e-4) and "poly(age, 3)[1]" in repr(tests[1])


def test_a_group_without_some_level_gets_a_note(table):
    found = lf.by_group(MODEL, "wage ~ region", table[table.union | (table.region != "south")], "union")
    assert "In group False, the data does not determine region[T.south]" in repr(found)


def test_folds_keep_a_group_together(table):
    sizes = []
    lf.tune([MODEL], "wage ~ educ", table, 2, groups="union", score=lambda r, w: sizes.append(len(r)) or 0.0)
    assert sorted(sizes) == sorted(table.union.value_counts())
