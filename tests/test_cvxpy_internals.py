"""What lossform assumes of CVXPY's insides. After a failure here, mend `lossform/terms/internals.py`."""

import re

import cvxpy as cp
import numpy as np
import pytest
from support import ROOT

from lossform.terms import internals

x, t = cp.Variable(3), cp.Variable(nonneg=True)
KINDS = {
    "AddExpression": x + 1,
    "NegExpression": -x,
    "multiply": 2 * x,
    "DivExpression": x / 2,
    "MulExpression": np.ones((2, 3)) @ x,
    "Sum": cp.sum(x),
    "index": x[:2],
    "special_index": x[[0, 2]],
    "Vstack": cp.vstack([x, x]),
    "Hstack": cp.hstack([x, x]),
    "Power": cp.square(x),
    "Pnorm": cp.norm2(x),
    "HuberAtom": cp.huber(x),
    "HuberPerspectiveAtom": cp.huber(x, 1, t),
    "quad_over_lin": cp.sum_squares(x),
    "maximum": cp.pos(x),
    **{name: getattr(cp, name)(x) for name in ("abs", "exp", "logistic", "log", "log1p", "entr", "norm1", "norm_inf")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_atom_has_the_name_that_the_readers_look_for(kind):
    assert internals.kind_of(KINDS[kind]) == kind, f"CVXPY {cp.__version__} has renamed {kind}"


def test_cone_data_shows_the_columns_the_constant_and_the_integers():
    whole = cp.Variable(integer=True)
    found = internals.cone_data(cp.Problem(cp.Minimize(whole + [2, 3, 4] @ x + 7), [x >= whole]), x, True)
    assert found.data["c"][found.first_column :][:3].tolist() == [2, 3, 4] and found.constant == 7
    assert found.data["c"][np.ravel(found.integer)].tolist() == [1]


def test_values_and_ids_can_be_set():
    internals.set_unchecked(positive := cp.Variable(nonneg=True), np.array(-1.0))
    internals.skip_ids(last := internals.last_id() + 1000)
    assert positive.value == -1 and cp.Variable().id > last


def test_no_other_module_reaches_inside():
    for file in (ROOT / "lossform").rglob("*.py"):
        reaches = re.search(r"from cvxpy|cp\.(atoms|reductions|lin_ops)|param_prob|save_value", file.read_text("utf-8"))
        assert file.name == "internals.py" or not reaches, file
