"""The plot of one column's effect."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from .columns import Categories, Column, Dates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS, _POINTS, _LEVELS = 100, 40, 20


class Curves(NamedTuple):
    """What some rows give, for each named line: a target, or the probability of a class."""

    names: list[str]
    means: np.ndarray  # [components, rows, lines]
    ends: np.ndarray | None  # [rows, lines, 2]


def plot_effect(
    frame: pd.DataFrame,
    column: pd.Series,
    kind: Column,
    curves: Callable[[pd.DataFrame], Curves],
    ax: "Axes | None",
) -> "Axes":
    """Give some rows of ``frame`` each of several values of ``column``, and draw their averages."""
    picked, places = _grid(column, kind)
    rows = frame.sample(min(len(frame), _ROWS), random_state=0)
    varied = pd.concat([rows] * len(picked), ignore_index=True)
    varied[column.name] = column.iloc[picked.repeat(len(rows))].reset_index(drop=True)
    names, means, ends = curves(varied)
    means = means.reshape(len(means), len(picked), len(rows), -1).mean(2)
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(5, 4), layout="constrained")[1]
    lines, apart = [], isinstance(kind, Categories)
    for line, own in enumerate(means.transpose(2, 0, 1)):
        lines += ax.plot(places, own.mean(0), "o" if apart else "-")
        bands = [(own.min(0), own.max(0), 0.35)]
        if ends is not None:
            lower, upper = ends[:, line].reshape(len(picked), len(rows), 2).mean(1).T
            bands.append((lower, upper, 0.15))
        for lower, upper, alpha in bands:
            draw = ax.vlines if apart else ax.fill_between
            draw(
                places,
                lower,
                upper,
                color=lines[-1].get_color(),
                alpha=alpha,
                linewidth=8 if apart else 0,
            )
    if apart:
        labels = ["missing" if pd.isna(level) else _plain(level) for level in column.iloc[picked]]
        ax.set_xticks(places, labels, rotation=45, ha="right")
    ax.set(xlabel=_plain(column.name), ylabel=_plain(names[0]) if len(names) == 1 else None)
    if len(names) > 1:
        for text, name in zip(ax.legend(lines, ["-"] * len(names)).get_texts(), names, strict=True):
            text.set_text(_plain(name))
    return ax


def _grid(column: pd.Series, kind: Column) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose values are shown, and their places on the axis."""
    values = kind.read(column)
    distinct, first, counts = np.unique(values, return_index=True, return_counts=True)
    if isinstance(kind, Categories):
        picked = first[np.sort(np.argsort(-counts, kind="stable")[:_LEVELS])]
        return picked, np.arange(len(picked))
    if np.isnan(distinct).all():
        raise ValueError(f"The column {column.name!r} has no values to show.")
    wanted = np.nanquantile(values, np.linspace(0.01, 0.99, _POINTS), method="nearest")
    picked = first[np.isin(distinct, wanted)]
    return picked, values[picked].astype("datetime64[s]" if isinstance(kind, Dates) else float)


def _plain(name: object) -> str:
    """Text that matplotlib does not read as a formula."""
    return str(name).replace("$", r"\$")
