"""What the pictures share."""

import re
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from lossform.errors import InputError


def require(value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise InputError(
            f"This plot cannot draw the {type(value).__name__} that it was given. Give it the result of {source}."
        )


def axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plain_text(label: Any) -> str:
    """Matplotlib reads $…$ as mathematics, and hides a legend entry that starts with an underscore."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def short_label(value: Any) -> str:
    return (
        f"{value:.3g}"
        if isinstance(value, float)
        else re.sub(r"\d+\.\d{4,}", lambda number: f"{float(number[0]):.3g}", str(value))
    )


def finish(ax: Axes, x: str, y: str) -> Axes:
    ax.set(xlabel=plain_text(x), ylabel=y)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax
