"""A process in which solvers are timed, so that one that hangs can be stopped, and one that crashes harms nothing."""

from pickle import PicklingError
from time import perf_counter
from typing import Any

import numpy as np

from lossform.errors import InputError
from lossform.solvers import dispatch
from lossform.study.contestants import Contestant, Run, Task, run
from lossform.terms.internals import last_id, skip_ids

LOADING_SECONDS = 120  # for the process to start, and to import what a solver needs
GRACE = 1.0  # seconds beyond the limit, in which a solver may still hand over its point
LONG_RUN = 2.0  # seconds, beside which the cost of first calls no longer matters

_loaded: dict[str, Any] = {}  # in the worker: the task and the contestant


class Worker:
    """It starts when it is first needed, and again after it was stopped."""

    def __init__(self) -> None:
        self.pool: Any = None

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(wait=True, kill_workers=True)
        self.pool = None

    def runs(self, task: Task, contestant: Contestant, repeats: int) -> list[Run]:
        """The timed ones, after one that warms up. A run that gives no point is the only one."""
        from loky import BrokenProcessPool, ProcessPoolExecutor

        self.pool = self.pool or ProcessPoolExecutor(1)
        runs: list[Run] = []
        limit, started = task.time_limit or np.inf, perf_counter()
        try:
            is_loaded = is_warm = False
            while len(runs) < repeats:
                if not is_loaded:
                    self.pool.submit(_load, task, contestant, last_id(), dispatch.BACKENDS).result(LOADING_SECONDS)
                started = perf_counter()
                found = self.pool.submit(_run_loaded).result(None if limit == np.inf else limit + GRACE)
                if not (is_loaded := found is not None):  # loky replaces a process whose memory has grown
                    continue
                if found.theta is None or (found.seconds > limit and (is_warm or found.seconds > LONG_RUN)):
                    return [found._replace(status="time_limit") if found.seconds > limit else found]
                runs += [found] if is_warm or found.seconds > LONG_RUN else []
                is_warm = True
        except TimeoutError:
            self.close()
            return [
                Run(status="time_limit", note="It was stopped at the time limit.", seconds=perf_counter() - started)
            ]
        except BrokenProcessPool as error:
            self.close()
            cause = str(error).split(". ")[0]
            return [Run(status="crashed", note=f"Its process ended: {cause}.", seconds=perf_counter() - started)]
        except PicklingError as error:
            raise InputError(
                f"{contestant.label}, the model or the data cannot be sent to the process that times it "
                f"({error.__cause__ and str(error.__cause__).splitlines()[-2]}). Keep open files and locks out of them."
            ) from None
        return runs


def _load(task: Task, contestant: Contestant, last: int, backends: dict[str, Any]) -> None:
    skip_ids(last)
    dispatch.BACKENDS.update(backends)
    dispatch.installed()  # which imports every solver
    _loaded.update(task=task, contestant=contestant)


def _run_loaded() -> Run | None:
    return run(**_loaded) if _loaded else None
