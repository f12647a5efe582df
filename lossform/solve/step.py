"""From a view to a step: scale its small problem, hand it to the backends, and keep track of the gains."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array, row_max
from lossform.solve import backends
from lossform.solve.balance import toll
from lossform.solve.central import follow_path
from lossform.solve.integers import search
from lossform.solve.kkt import Yardstick
from lossform.solve.proofs import prove_failure
from lossform.solve.request import Request
from lossform.solve.small import Duals
from lossform.solve.ties import merge_ties
from lossform.solve.view import View
from lossform.terms.program import Program

REACH = 1e4  # a kink further than this many units reaches the backend as if it were this far


class Step(NamedTuple):
    z: Array
    duals: Duals


class Progress:
    """Whether the loop is getting anywhere, and the scale on which to pose its next problem."""

    def __init__(self, view: View) -> None:
        task = view.task
        self.best, self.solves, self.idle, self.slow, self.failures = view, 0, 0, 0, 0
        self.floor = 0.0  # the least unit; it rises when the solution seems far away
        self.damping = 0.01  # of Newton's model; it rises when a step must be cut far short
        # One step of refinement makes least squares as accurate as a QR solve.
        refine = task.structure.quadratic and task.structure.additive and not task.frame.side.has_loss
        self.needed = 2 if refine and task.survey.shape.inflation > 100 and task.settings.is_native else 1

    def is_done(self, view: View) -> bool:
        return self.solves >= self.needed and view.passes

    @property
    def is_stuck(self) -> bool:
        return self.idle > 5 or self.best.overshot or self.best.task.settings.seconds_left < 0

    def record(self, old: View, new: View) -> None:
        self.solves += 1
        fell = new.objective < old.objective - old.resolution
        self.idle += not (new.gap < min(old.gap, self.best.gap) / 2 or fell or new.small.fresh or self.solves == 1)
        self.slow += new.gap > old.gap / 3
        self.best = min(new, self.best, key=lambda view: view.rank)

    def unit(self, view: View) -> float:
        """The expected length of the step. After a round that gained nothing, zoom in on the error left."""
        frame, folded = view.task.frame, view.folded
        structure, unit = view.task.structure, view.gauge.unit
        if structure.smooth_peaks:  # Newton's model holds for a few temperatures
            unit = min(max(unit, folded.top), 10 * structure.smooth_peaks[0][1] / view.task.survey.top_weight)
        elif not (structure.hinges or structure.curves):
            unit = max(unit, folded.top)
        unit = max(unit, view.certificate.broken_by.max(initial=0.0))
        if folded.curvature and not structure.curved:
            unit = max(unit, np.sqrt(view.fold.squares / view.fold.present) / folded.curvature)
        # A penalty can pull the fit away from a point that has no residuals.
        if frame.side.parts and not structure.smooth_peaks:
            unit = max(unit, 1e-3 * frame.reach[0])
        return max(unit * np.clip(1e3 * view.gap, 1e-10, 1.0) if self.idle % 2 else unit, self.floor)


def solve_small(view: View, progress: Progress, hessian: Array | None = None) -> Step | None:
    """The small problem's solution, or the nearest thing to it; None if it has none.

    `hessian` is added to the folded rows' own.
    """
    task, unit, tol = view.task, progress.unit(view), view.task.settings.tol
    if task.structure.curved and hessian is None:  # damping that fades as the fit converges
        hessian = np.diag(task.frame.mass**2) * (progress.damping * min(view.gap, 1.0) * view.folded.pull / unit)
    pull, complete = _pull(view, unit), view.plan.band == np.inf or not len(view.duals.keys)
    if task.frame.links is not None:
        step = _lifted_step(view, unit, pull, hessian)
        progress.idle += 3 * (step is None and complete)
        return step
    request, share_out = merge_ties(_request(view, unit, pull, hessian))
    if progress.idle and np.abs(request.u[request.program.in_cone()]).max(initial=0.0) > 1e4:
        request = request._replace(u=4 * request.u)  # where constraints only touch, the duals must grow without end
    if not complete and view.plan.band is not None and task.structure.kinked and task.structure.additive:
        request = request._replace(far=50.0)  # so long a step would cross the folded rows anyway
    task.effort.kept_rows, z, u, error = len(view.duals.keys), None, request.u, np.inf
    for answer in backends.answers(request, task.effort):
        if answer.z is not None and (z is None or answer.error < error):
            z, u, error = answer.z, answer.u, answer.error
        if error <= tol or task.settings.seconds_left < 0:
            break
        if answer.status.startswith("unbounded") and not complete:
            return None
        if not progress.failures:
            prove_failure(view, request.program, complete)
        progress.failures += 1
    if z is None:
        progress.idle, progress.floor = progress.idle + complete, REACH * unit
        return None
    length = np.abs(z).max()
    progress.idle += 2 * (error > max(tol, 1e-4))
    progress.floor = unit * length if length > REACH / 100 else 0.0
    return Step(unit * z, view.small.split(pull * share_out(u)))


def integer_step(view: View) -> tuple[Step | None, bool]:
    """The step to the best point that the search found, if any, and whether the search finished."""
    unit = Progress(view).unit(view)
    request = _request(view, unit, _pull(view, unit), None)
    answer = search(request, view.task.effort)
    if answer.z is None:
        if view.task.settings.seconds_left > 0:
            prove_failure(view, request.program, True)
        return None, False
    return Step(unit * answer.z, view.small.split(0 * answer.u)), answer.status == "optimal"


def _lifted_step(view: View, unit: float, pull: float, hessian: Array | None) -> Step | None:
    """Solve the small problem within the frame's links. A coefficient that goes far pays for its rounding."""
    task, small, frame = view.task, view.small, view.task.frame
    assert frame.links is not None
    program = small.program if hessian is None else small.program.with_quadratic(hessian)
    cost, free = toll(task, view.certificate.pull), 100 * view.gauge.spread / (task.exposure + 1e-300)
    paying = (cost > 0) & frame.T.any(axis=1)
    units = row_max(frame.T[paying])
    extra = [Program.of_rows(frame.links, 0.0, -np.inf, np.inf)]
    for sign in (1.0, -1.0):  # cost·max(±θ − free, 0)
        beyond = Program.of_rows(sign * frame.T[paying], (free - sign * view.theta)[paying], -cost[paying], 0.0)
        extra.append(beyond.with_rows_scaled(1 / units))
    program = Program.stack([program, *extra], frame.k).in_units(unit, pull)
    noise = np.pad(small.noise, (0, len(program.b) - len(small.noise))) / unit
    z, u, steps = follow_path(program, noise, task.settings.deadline)
    task.effort.solver, task.effort.iterations = "native", task.effort.iterations + steps
    return None if z is None else Step(unit * z, small.split(pull * u[: len(small.u)]))


def _pull(view: View, unit: float) -> float:
    """The unit of the duals."""
    task, pull = view.task, view.folded.pull
    if task.frame.side.has_loss:
        return view.small.side_pull(unit) or 1.0
    if not pull:
        side = view.small.side_pull(unit)
        return (side if view.small.u.any() or not view.violation else 0.0) or task.slope_at(unit) or 1.0
    return max(pull, task.slope_at(unit)) if task.frame.side.parts or view.violation else pull


def _request(view: View, unit: float, pull: float, hessian: Array | None) -> Request:
    frame, program, (size, force, share) = view.task.frame, view.small.program, view.certificate.yardstick
    if hessian is not None:
        program = program.with_quadratic(hessian)
    program = program.in_units(unit, pull)
    if len(program.b) and not len(program.integer):  # so that no outlier's size reaches the backend
        low, high = (np.where(program.soft > 0, program.soft * end, 0.0) for end in (program.lo, program.hi))
        near = np.minimum(np.maximum(program.b, low - REACH), high + REACH)
        program = program._replace(b=np.where(program.in_cone(), program.b, near) if program.cones else near)
    force = force / pull
    if not view.folded.pull or view.violation:  # the slopes here say nothing of those at the solution
        force[: frame.k] += 1e-3 * frame.mass
    yardstick = Yardstick(program.by_cone((size / unit).clip(1e-4, 1.0)), force, share)
    return Request(program, view.small.u / pull, yardstick, view.task.settings)
