"""The image benchmarks' tables and figure."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ..results import Results, column, runs, table
from .grids import METHODS

METRICS = {"Accuracy": "accuracy", "NLL": "nll", "ECE": "ece"}


def tested(name: str) -> dict[str, list[Any]]:
    results = Results(f"images-{name}").read()
    found = {m: runs(results, f"test/{m}") for m in METHODS}
    return {method: own for method, own in found.items() if own}


def scores(name: str) -> str:
    cells = {
        **{title: ("clean", metric) for title, metric in METRICS.items()},
        "Corrupted NLL": ("corrupted", "nll"),
        "Without contrast and brightness": ("others",),
        "AUROC": ("auroc",),
    }
    found = tested(name)
    for run in (run for own in found.values() for run in own):
        kinds = run["nll_by_corruption"].items()
        run["others"] = fmean(nll for kind, nll in kinds if kind not in ("contrast", "brightness"))
    rows = [
        [method, len(own), *(column(own, *path) for path in cells.values())]
        for method, own in found.items()
    ]
    return table(["Method", "Seeds", *cells], rows)


def draw_severity(path: Path) -> None:
    import matplotlib.pyplot as plt

    from pyro_empatch.diagnostics import plot_severity

    levels = {
        method: [
            {metric: fmean(seed[metric] for seed in level) for metric in METRICS.values()}
            for level in zip(*([run["clean"], *run["by_severity"]] for run in own), strict=True)
        ]
        for method, own in tested("10k").items()
    }
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    for ax, title in zip(axes, ("NLL", "ECE", "Accuracy"), strict=True):
        plot_severity(levels, METRICS[title], ax=ax).set_ylabel(title)
        ax.lines[-1].set(color="black", linewidth=2.5)
        ax.legend(fontsize=8).set_visible(ax is axes[0])
    figure.savefig(path, dpi=80)


TABLES: dict[str, Callable[[], str]] = {
    **{f"{name}-scores": partial(scores, name) for name in ("10k", "60k")},
}
