"""Plots. Each takes one prediction or a mapping of named ones, and returns what it drew on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from .._core.tensors import Data, as_tensors, check_option
from ..prediction.result import ClassPrediction, Prediction
from ..prediction.scores import ECE_BINS, metrics_of, observed_only
from .comparison import Uncertainty, auroc, risk_coverage
from .groups import Exported, is_arviz_1, to_numpy
from .report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text
Predictions = Prediction | Mapping[str, Prediction]


def _axes(ax: "Axes | None", **labels: object) -> "Axes":
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(5, 4), layout="constrained")[1]
    ax.set(**labels)
    ax.yaxis.label.set_parse_math(False)
    return ax


def _legend(ax: "Axes", loc: Literal["best", "upper left"] = "best") -> None:
    _as_typed(ax.legend(loc=loc).get_texts())


def _as_typed(texts: Iterable["Text"]) -> None:
    """Show names as typed. Each was given a space first, as Matplotlib skips those with a _."""
    for text in texts:
        text.set(text=text.get_text().removeprefix(" "), parse_math=False)


def _named(predictions: Predictions, *, classes: bool) -> Mapping[str, Prediction]:
    named = predictions if isinstance(predictions, Mapping) else {"prediction": predictions}
    if any(isinstance(prediction, ClassPrediction) != classes for prediction in named.values()):
        raise TypeError("plot_reliability is for classes; plot_coverage and plot_bands are not.")
    return named


def plot_reliability(
    predictions: Predictions, y: Data, *, bins: int = ECE_BINS, ax: "Axes | None" = None
) -> "Axes":
    """Accuracy against confidence, in ``bins`` of equal width. A marker's area shows its rows."""
    ax = _axes(ax, xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.03), ylim=(-0.03, 1.03))
    ax.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
    for name, prediction in _named(predictions, classes=True).items():
        scores = observed_only(prediction.scores(y), prediction.read(y))
        confidence, correct = to_numpy(scores["confidence"]), to_numpy(scores["correct"])
        member = np.minimum((confidence * bins).astype(int), bins - 1)
        count = np.bincount(member)
        centre, accuracy = (
            np.bincount(member, values)[count > 0] / count[count > 0]
            for values in (confidence, correct)
        )
        label = f" {name} (ECE {metrics_of(scores)['ece']:.3f})"
        (line,) = ax.plot(centre, accuracy, linewidth=1, label=label)
        sizes = 6 + 250 * count[count > 0] / count.sum()
        ax.scatter(centre, accuracy, sizes, color=line.get_color(), alpha=0.7)
    _legend(ax, loc="upper left")
    return ax


def plot_risk_coverage(
    predictions: Predictions, y: Data, *, by: Uncertainty = "uncertainty", ax: "Axes | None" = None
) -> "Axes":
    """The risk that is left when the cases with the most of ``by`` go unanswered."""
    ax = _axes(ax, xlabel="Share answered", ylabel="Risk", xlim=(0, 1))
    named = predictions if isinstance(predictions, Mapping) else {"prediction": predictions}
    for name, prediction in named.items():
        curve = risk_coverage(prediction, y, by)
        ax.plot(curve["coverage"], curve["risk"], label=f" {name}")
    _legend(ax, loc="upper left")
    return ax


def plot_severity(
    results: Mapping[str, Sequence[Mapping[str, float]]],
    metric: str = "nll",
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """A ``metric`` against the severity of a corruption.

    :param results: for each method's name, ``evaluate``'s results from severity 0 up.
    """
    ax = _axes(ax, xlabel="Corruption severity", ylabel=metric)
    for name, levels in results.items():
        ax.plot([level[metric] for level in levels], marker="o", markersize=4, label=f" {name}")
    ax.set_xticks(range(max(map(len, results.values()))))
    _legend(
        ax,
    )
    return ax


def plot_uncertainty(
    familiar: Prediction,
    unfamiliar: Prediction,
    part: Uncertainty = "uncertainty",
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Histograms of a score for ``familiar`` and ``unfamiliar`` predictions, with its AUROC.

    :param part: the score, as ``by`` in ``risk_coverage``.
    """
    check_option("part", part, Uncertainty)
    known, unknown = (
        getattr(prediction, part).flatten().cpu() for prediction in (familiar, unfamiliar)
    )
    both = torch.cat([known, unknown])
    ax = _axes(
        ax, xlabel=part.capitalize(), ylabel="Density", title=f"AUROC {auroc(known, unknown):.3f}"
    )
    edges = np.histogram_bin_edges(to_numpy(both), 30).tolist()
    for name, values in (("familiar", known), ("unfamiliar", unknown)):
        ax.hist(to_numpy(values), edges, density=True, alpha=0.6, label=f" {name}")
    _legend(
        ax,
    )
    return ax


def plot_bands(
    x: Data,
    prediction: Prediction,
    *,
    probs: Sequence[float] = (0.5, 0.9),
    data: tuple[Data, Data] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The predictive mean and central intervals along one input, over any ``data`` (x, y).

    :param probs: the intervals' probabilities.
    """
    _named(prediction, classes=False)
    position = to_numpy(as_tensors(x)).ravel()
    if len(position) != prediction.mean.numel():
        raise ValueError("plot_bands needs one input and one output for each row.")
    order = position.argsort()
    ax = _axes(ax, xlabel="x", ylabel="y")
    (line,) = ax.plot(position[order], to_numpy(prediction.mean).ravel()[order], label="mean")
    for prob in sorted(probs, reverse=True):
        lower, upper = (to_numpy(end).ravel()[order] for end in prediction.interval(prob))
        colour = line.get_color()
        ax.fill_between(position[order], lower, upper, color=colour, alpha=0.2, linewidth=0)
    if data is not None:
        seen_x, seen_y = (to_numpy(as_tensors(part)).ravel() for part in data)
        ax.scatter(seen_x, seen_y, 6, color="black", zorder=3)
    return ax


def plot_coverage(predictions: Predictions, y: Data, *, ax: "Axes | None" = None) -> "Axes":
    """How often central intervals hold the target. Below the diagonal, they are too narrow."""
    ax = _axes(ax, xlabel="Nominal coverage", ylabel="Observed coverage", xlim=(0, 1), ylim=(0, 1))
    ax.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
    nominal = np.linspace(0, 1, 51)
    for name, prediction in _named(predictions, classes=False).items():
        needed = np.abs(2 * to_numpy(prediction.cdf(y)).ravel() - 1)
        ax.plot(nominal, [(needed <= level).mean() for level in nominal], label=f" {name}")
    _legend(ax, loc="upper left")
    return ax


def plot_errors(reports: Report | Mapping[str, Report], *, most: int = 25) -> "Figure":
    """Each parameter's error in its centre and in its width, from one or several named ``reports``.

    :param most: show so many parameters, those with the largest shift in any report.
    """
    import matplotlib.pyplot as plt
    import pandas

    named = reports if isinstance(reports, Mapping) else {"guide": reports}
    tables = {name: r.parameters for name, r in named.items() if r.parameters is not None}
    if not tables or len(tables) < len(named):
        raise ValueError(
            "plot_errors needs reports on posteriors, and a fixed σ has no such errors."
        )
    shifts = pandas.concat([table["shift"] for table in tables.values()], axis=1).max(axis=1)
    labels = shifts.nlargest(most).index
    size = 8, 1.5 + 0.25 * len(labels)
    figure, (centres, widths) = plt.subplots(1, 2, sharey=True, figsize=size, layout="constrained")
    for number, (name, table) in enumerate(tables.items()):
        shown = table.reindex(labels)
        rows = np.arange(len(labels)) + 0.5 * ((number + 0.5) / len(tables) - 0.5)
        centres.scatter(shown["centre"], rows, s=18, label=f" {name}")
        widths.scatter(shown["width"], rows, s=18)
    centres.set(xlabel="Error of the mean, in posterior deviations", ylim=(len(labels) - 0.5, -0.5))
    widths.set(xlabel="Deviation, over the posterior's")
    for ax, exact in ((centres, 0), (widths, 1)):
        ax.axvline(exact, color="grey", linestyle=":", linewidth=1)
    centres.set_yticks(range(len(labels)), labels, parse_math=False)
    _legend(centres)
    return figure


def plot_marginals(
    posteriors: Mapping[str, Exported], var_names: Sequence[str] | None = None
) -> "Figure":
    """ArviZ's forest plot of named ``to_arviz`` results, such as a guide's beside NUTS's.

    Intervals suit a guide with few distinct draws, where a smooth density would flatter it.

    :param posteriors: a mapping from names to those results.
    :param var_names: the variables to show.
    """
    import arviz
    import matplotlib
    from matplotlib.text import Text

    named = {f" {name}": posterior for name, posterior in posteriors.items()}
    options = {"var_names": var_names, "combined": True}
    with matplotlib.rc_context({"text.parse_math": False}):
        if is_arviz_1():
            plot = arviz.plot_forest(named, backend="matplotlib", **options)
            plot.add_legend("model")
            figure = plot.viz["figure"].item()
        else:
            axes = arviz.plot_forest(list(named.values()), model_names=list(named), **options)
            figure = axes.flat[0].figure
            figure.set_layout_engine("constrained")
    _as_typed(figure.findobj(Text))
    return figure
