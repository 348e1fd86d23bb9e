"""The tables of the estimators."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from scipy.stats import rankdata

from ..results import Results, column, runs, table
from .data import CLASSIFICATION, REGRESSION

OURS, BOOSTING = "Ours", "Calibrated gradient boosting"
REGRESSORS = (OURS, "Ensemble of 5", "MC dropout", "Gaussian process", "NGBoost")
CLASSIFIERS = (OURS, BOOSTING, "Logistic regression")
SIZES = (100, 1000, 10_000, 100_000)


def scores(
    methods: Sequence[str], names: Sequence[str], metric: str, digits: int, ranked: bool = False
) -> str:
    results = Results("tabular").read()
    found = [[runs(results, f"{name}/{method}") for name in names] for method in methods]
    rows = [
        [method, *(column(own, metric, digits=digits) for own in each)]
        for method, each in zip(methods, found, strict=True)
    ]
    if not ranked:
        return table(["", *names], rows)
    means = [[-fmean(run[metric] for run in own) for own in each] for each in found]
    ranks = rankdata(means, axis=0).mean(1)
    return table(
        ["", *names, "Mean rank"], [[*row, f"{r:.2f}"] for row, r in zip(rows, ranks, strict=True)]
    )


def times() -> str:
    found = [Results("tabular").read()[f"time/{rows}"] for rows in SIZES]
    seconds, coverage = ([own[key] for own in found] for key in ("seconds", "coverage"))
    rows = [
        ["Seconds", *(f"{s:.0f}" for s in seconds)],
        ["Coverage", *(f"{c:.3f}" for c in coverage)],
    ]
    return table(["Rows", *(f"{rows:,}" for rows in SIZES)], rows)


TABLES: dict[str, Callable[[], str]] = {
    "tabular-log-likelihood": partial(scores, REGRESSORS, REGRESSION, "log_likelihood", 2, True),
    "tabular-rmse": partial(scores, REGRESSORS, REGRESSION, "rmse", 2),
    "tabular-coverage": partial(scores, REGRESSORS, REGRESSION, "coverage", 3),
    "tabular-log-loss": partial(scores, CLASSIFIERS, CLASSIFICATION, "log_loss", 3),
    "tabular-time": times,
}
