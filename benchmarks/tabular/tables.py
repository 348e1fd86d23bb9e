"""The tables of the estimators."""

from collections.abc import Callable, Sequence
from functools import partial
from math import floor, log10
from statistics import fmean

from scipy.stats import rankdata

from ..results import Results, column, mean_and_error, runs, table
from . import forecasts, mixed_data
from .data import CLASSIFICATION, REGRESSION

OURS, BOOSTING = "Ours", "Calibrated gradient boosting"
REGRESSORS = (OURS, "Ensemble of 5", "MC dropout", "Gaussian process", "NGBoost")
CLASSIFIERS = (OURS, BOOSTING, "Logistic regression")
_TREES = ("CatBoost", "HistGradientBoosting", "HistGradientBoosting, told")
_RIVALS = ("NGBoost", "Quantile boosting")


def scores(
    methods: Sequence[str], names: Sequence[str], metric: str, digits: int, ranked: bool = False
) -> str:
    results = Results("tabular").read()
    # Every method is scored on the splits that we have run.
    by_method = [
        [
            runs(results, f"{name}/{method}")[: len(runs(results, f"{name}/{OURS}"))]
            for name in names
        ]
        for method in methods
    ]
    rows = [
        [method, *(column(own, metric, digits=digits) for own in by_table)]
        for method, by_table in zip(methods, by_method, strict=True)
    ]
    if not ranked:
        return table(["", *names], rows)
    means = [[-fmean(run[metric] for run in own) for own in by_table] for by_table in by_method]
    ranks = rankdata(means, axis=0).mean(1)
    return table(
        ["", *names, "Mean rank"], [[*row, f"{r:.2f}"] for row, r in zip(rows, ranks, strict=True)]
    )


def mixed(metric: str, rivals: Sequence[str]) -> str:
    """Each method's score, and ours over that of the rival with the best mean, split by split."""
    results, rows = Results("tabular-mixed").read(), []
    for name, source in mixed_data.TABLES.items():
        # Classes have no CRPS, so their log loss stands in.
        key = "error" if source.kind == "classes" else metric
        by_method = {
            method: [run[key] for run in runs(results, f"{name}/{method}")]
            for method in (OURS, "Ours, untold", *rivals)
        }
        best = min((by_method[method] for method in rivals if by_method[method]), key=fmean)
        cells = [
            f"{fmean(own):,.{max(3 - int(log10(fmean(own))), 0)}f}" if own else ""
            for own in by_method.values()
        ]
        ratios = [
            mean_and_error([a / b for a, b in zip(own, best, strict=False)]) if own else ""
            for own in (by_method[OURS], by_method["Ours, untold"])
        ]
        rows.append([name, cells[0], *cells[2:], *ratios])
    return table(["", OURS, *rivals, "Ours over the best", "The same, untold"], rows)


def mixed_coverage() -> str:
    results, rows, methods = Results("tabular-mixed").read(), [], (OURS, "Ours, untold", *_RIVALS)
    for name, source in mixed_data.TABLES.items():
        by_method = (runs(results, f"{name}/{method}") for method in methods)
        cells = [
            column(own, "coverage") if own and source.kind != "classes" else "" for own in by_method
        ]
        ours, theirs = (
            fmean(run["seconds"] for run in runs(results, f"{name}/{method}"))
            for method in (OURS, "CatBoost")
        )
        rows.append([name, *cells, f"{ours:.0f}", f"{ours / theirs:.1f}"])
    return table(["", *methods, "Our seconds", "Over CatBoost's"], rows)


def times() -> str:
    timed = [run for key, run in Results("tabular").read().items() if key.startswith("time/")]
    rows = [
        [
            run["table"],
            *(f"{run[key]:,}" for key in ("rows", "columns", "levels")),
            *(f"{run[key]:,.0f}" for key in ("seconds", "megabytes")),
            *(f"{run[key]:.3f}" for key in ("r2", "coverage")),
            f"{run['catboost']['seconds']:.1f} s, R² {run['catboost']['r2']:.3f}"
            if "catboost" in run
            else "",
        ]
        for run in sorted(timed, key=lambda run: (run["table"], run["rows"], run["columns"]))
    ]
    header = ["", "Rows", "Columns", "Levels", "Seconds", "Peak MB", "R²", "Coverage", "CatBoost"]
    return table(header, rows)


def forecast_scores() -> str:
    results, rows = Results("tabular").read(), []
    for name, series in forecasts.SERIES.items():
        ours, theirs = (runs(results, f"forecast/{name}/{method}") for method in forecasts.METHODS)
        coverages = [
            f"{column(own, 'coverage', digits=2)} ({min(run['coverage'] for run in own):.2f})"
            for own in (ours, theirs)
        ]
        totals = [f"{sum(run['total'] for run in own):.0f}" for own in (ours, theirs)]
        crps = [fmean(run["crps"] for run in own) for own in (ours, theirs)]
        scores = [f"{value:,.{max(2 - floor(log10(value)), 0)}f}" for value in crps]
        rows.append([name + " †" * series.tuned, *coverages, " and ".join(totals), *scores])
    header = ["Our coverage (worst)", "Smoothing's", "Totals covered", "Our CRPS", "Smoothing's"]
    return table(["", *header], rows)


def group_coverage() -> str:
    results, rows = Results("tabular").read(), []
    for kind in ("named", "described"):
        coverages = [run["coverage"] for run in runs(results, f"groups/{kind}")]
        rows.append(
            [kind, mean_and_error(coverages), *(f"{end(coverages):.2f}" for end in (min, max))]
        )
    return table(["Groups are", "Coverage", "Lowest", "Highest"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "tabular-log-likelihood": partial(scores, REGRESSORS, REGRESSION, "log_likelihood", 2, True),
    "tabular-rmse": partial(scores, REGRESSORS, REGRESSION, "rmse", 2),
    "tabular-coverage": partial(scores, REGRESSORS, REGRESSION, "coverage", 3),
    "tabular-log-loss": partial(scores, CLASSIFIERS, CLASSIFICATION, "log_loss", 3),
    "tabular-time": times,
    "tabular-forecasts": forecast_scores,
    "tabular-groups": group_coverage,
    "tabular-mixed-error": partial(mixed, "error", _TREES),
    "tabular-mixed-crps": partial(mixed, "crps", _RIVALS),
    "tabular-mixed-coverage": mixed_coverage,
}
