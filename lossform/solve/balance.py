"""The balance of forces on each coefficient itself. A frame mixes coefficients, so that a strong term there
can hide a weak one: a penalty on a column in huge units, say, or any force along what the data cannot see."""

import numpy as np
from scipy import linalg

from lossform.data.arrays import EPS, Array, row_max
from lossform.solve.task import ROUNDING, Task


def toll(task: Task, pull: float) -> Array:
    """What a unit step in each entry of θ costs in rounding, if the loss has this slope. No weaker force gains."""
    return EPS * pull * task.exposure


def imbalance(task: Task, x: Array, u: Array, data: Array, force: float, pull: float) -> float:
    """The least relative change in the forces that balances them.

    `u` are the side's duals. `data` is the rows' gradient along the whitened directions, and `force` its yardstick.
    """
    frame, shape, tol = task.frame, task.survey.shape, max(task.settings.tol, 1e-15)
    (gradient, terms), root, d = _side_forces(task, x, u), _root(task), len(frame.T)
    gradient = gradient + data @ root
    blank = EPS * pull * frame.reach[0] / frame.reach[:d] * (task.exposure == 0)  # such a column has only its reach
    terms += (100 * ROUNDING * np.abs(data) @ np.abs(root) + 2 * np.sqrt(d) * (toll(task, pull) + blank)) / tol + 1e-300

    # Most often, the data alone can answer for what the side's own terms cannot.
    left = gradient * (np.abs(gradient) > tol * terms)
    answered = not (left @ shape.null).any() and np.abs(left @ shape.whiten).max(initial=0.0) <= tol * force
    if answered and frame.links is None:  # the frame's own check gives the figure
        return 0.0
    # Else the least ‖y‖ with Bᵀy = gradient. Sorting and pivoting keep the light rows of B accurate.
    B = np.vstack([force * root, np.diag(terms)])
    R, pivots = linalg.qr(B[np.argsort(-row_max(B))], mode="r", pivoting=True, check_finite=False)
    error = np.linalg.norm(linalg.blas.dtrsv(R[:d], gradient[pivots], trans=1))
    return float(error) if error == error else np.inf


def balanced(task: Task, x: Array, u: Array, slopes: Array) -> Array:
    """The rows' slopes, corrected to balance the side. Near an exact fit, the residuals are too blurred to do that."""
    block, (gradient, terms) = task.survey.rows.whole, _side_forces(task, x, u)
    terms += 1e-8 * task.exposure * (terms / task.exposure)[terms > 0].min(initial=1e100) + 1e-300
    B, left = _root(task).T / terms[:, None], (gradient - block.moment(slopes) / task.survey.rows.weight) / terms
    order = np.argsort(-row_max(B))
    change = linalg.lstsq(B[order], left[order], cond=1e-200, check_finite=False, lapack_driver="gelsy")[0]
    return slopes + block.weigh(block.project(task.survey.shape.whiten @ change[:, None])[:, 0])


def _root(task: Task) -> Array:
    """Takes a step in θ to its whitened coordinates."""
    root, (d, rank) = task.survey.shape.root, task.survey.shape.whiten.shape
    return root[:rank] if len(root) == d else np.column_stack([np.zeros(rank), root[:rank]])


def _side_forces(task: Task, x: Array, u: Array) -> tuple[Array, Array]:
    """The side's gradient in θ, as a mean over rows, and the size of its terms with their rounding."""
    frame, weight, tol = task.frame, task.survey.rows.weight, max(task.settings.tol, 1e-15)
    side, d, u = frame.side.program, len(frame.T), u * frame.row_factors
    own = (side.c + side.P @ x) / weight
    share = np.where(side.in_cone(), 1.0, 1e-3)  # the duals of linear constraints can cancel
    duals = share * np.abs(u) + side.heights() / weight + 1e-12 / tol * side.by_cone(np.abs(u))
    # A ridge pulls towards 0, which a coefficient reaches only to the rounding of its expected size.
    noise = 100 * ROUNDING * abs(side.P) @ (np.abs(x) + frame.reach) / weight
    sizes = abs(side.A)
    if noise[d:].any():  # the rows that tie the side's own variables to θ pass their noise on
        duals += sizes[:, d:] @ (noise[d:] / ((sizes[:, d:] ** 2).sum(axis=0) + 1e-300)) / tol
    return (own - u @ side.A)[:d], (np.abs(own) + duals @ sizes + noise / tol)[:d]
