"""What the methods that choose rows return."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lossform.data.arrays import Array
from lossform.data.formulas import with_gaps
from lossform.result import Fit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustFit(Fit):
    """A fit to chosen rows. Its status and gap describe the final fit on those rows.

    Attributes:
        inliers: Marks the rows whose |residual| is at most `threshold`; for `lts`, in the reweighted fit.
        threshold: 2.5 robust scales, unless RANSAC was given one.
        exact: Whether so many rows lie exactly on the fit that the scale is 0, as with a pile of tied responses.
        method: "RANSAC", "LTS" or "MM".
    """

    inliers: Any
    threshold: float
    exact: bool
    method: str

    def aligned(self, kept: Array) -> Any:
        return replace(super().aligned(kept), inliers=with_gaps(self.inliers, kept, False))

    @property
    def _title(self) -> str:
        return f"{self.method} fit, in its last step"

    def _headline(self) -> list[str]:
        count = (
            f"{self.inliers.sum():,} of {len(self.inliers) - self.dropped:,} rows are inliers"
            if isinstance(self.inliers, np.ndarray)
            else "inliers"
        )
        lines = [*super()._headline(), f"{count}, within {self.threshold:.4g}"]
        if self.exact:
            lines.append(
                "exact fit: the scale is 0, so every row off the fit is an outlier. "
                "If the inliers only share one value of y, use lf.fit."
            )
        return lines
