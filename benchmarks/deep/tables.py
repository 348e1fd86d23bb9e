"""The tables of the networks that are trained from scratch or fine-tuned."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean, stdev
from typing import Any

from ..results import Results, column, runs, table
from .loops import LOOPS
from .tasks import SETTINGS

FULL = [name for name, setting in SETTINGS.items() if setting.full]
Share = Callable[[str], tuple[float, float]]
"""From a task to a share of the ensemble's gain, and its standard error."""


def runs_of(name: str, method: str, options: str = "") -> list[Any]:
    """Every seed of a method at the setting's own rate."""
    rate = f", lr={SETTINGS[name].lr:g}" * (method not in ("ensemble", "time", *LOOPS))
    return runs(Results("deep").read(), f"{name}/{method}{rate}{options}")


def tuned(name: str, method: str, *, dropout: bool) -> tuple[str, list[Any]]:
    """The last option of the candidate with the best validation NLL, and its seeds."""
    results, start = Results("deep").read(), f"{name}/{method}, lr="
    tried = {
        key.removesuffix("/0"): run["validation"]["nll"]
        for key, run in results.items()
        if key.startswith(start) and key.endswith("/0") and key.count("=") == 1 + dropout
    }
    best = min(tried, key=tried.__getitem__)
    return best.rpartition("=")[2], runs(results, best)


def rival(name: str, method: str) -> tuple[str, list[Any]]:
    """The options that validation rows chose for a rival, and its seeds with those."""
    results, start = Results("deep").read(), f"{name}/{method}, "
    tried = {
        key.removesuffix("/0"): run["validation"]["nll"]
        for key, run in results.items()
        if key.startswith(start) and key.endswith("/0")
    }
    best = min(tried, key=tried.__getitem__)
    return best.removeprefix(start), runs(results, best)


def share(name: str, own: list[Any], part: str = "test") -> tuple[float, float]:
    """Of the ensemble's gain in NLL over one plain network, with its error over seeds."""
    plain = [run["test"]["nll"] for run in runs_of(name, "plain")]
    ours, gain = (
        [run[part]["nll"] for run in own],
        fmean(plain) - runs_of(name, "ensemble")[0]["test"]["nll"],
    )
    error = sum(stdev(values) ** 2 / len(values) for values in (plain, ours)) ** 0.5
    return (fmean(plain) - fmean(ours)) / gain, error / gain


def percent(value: float, error: float | None = None) -> str:
    text = f"{value:.0%}" if error is None else f"{100 * value:.0f} ± {error:.0%}"
    return text.replace("-", "−")


def headline() -> str:
    rows = []
    for name, setting in SETTINGS.items():
        plain, ours, ensemble = (runs_of(name, method) for method in ("plain", "ours", "ensemble"))
        nll = [column(own, "test", "nll") if own else "" for own in (plain, ours, ensemble)]
        gain = percent(*share(name, ours)) if ensemble else ""
        rows.append([setting.title, *nll, gain, f"{runs_of(name, 'time')[0]:.2f}×"])
    return table(
        ["", "NLL, plain", "Ours", "Ensemble of 5", "Our share of its gain", "Our time"], rows
    )


def _by_method(part: str, metric: str) -> str:
    rows = []
    for name, setting in SETTINGS.items():
        dropout = tuned(name, "plain", dropout=True)[1] if setting.full else []
        by_method = (
            runs_of(name, "plain"),
            dropout,
            runs_of(name, "ours"),
            runs_of(name, "ensemble"),
        )
        if metric in by_method[0][0].get(part, ()):
            rows.append(
                [setting.title, *(column(own, part, metric) if own else "" for own in by_method)]
            )
    return table(["", "Plain", "MC dropout", "Ours", "Ensemble of 5"], rows)


def best_rates() -> str:
    rows = []
    for name in FULL:
        columns = [tuned(name, "plain", dropout=False), tuned(name, "ours", dropout=False)]
        columns.append(tuned(name, "plain", dropout=True))
        cells = (f"{column(own, 'test', 'nll')} ({value})" for value, own in columns)
        rows.append([SETTINGS[name].title, *cells])
    return table(["NLL", "Plain (its rate)", "Ours (its rate)", "MC dropout (its p)"], rows)


def _shares(columns: dict[str, Share]) -> str:
    """Each method's share of the ensemble's gain on each task, and the mean over the tasks."""
    shares = [[measure(name) for measure in columns.values()] for name in FULL]
    rows = [
        [SETTINGS[name].title, *(percent(*entry) for entry in row)]
        for name, row in zip(FULL, shares, strict=True)
    ]
    means = []
    for entries in zip(*shares, strict=True):
        values, errors = zip(*entries, strict=True)
        means.append(percent(fmean(values), math.hypot(*errors) / len(errors)))
    return table(["", *columns], [*rows, ["Mean", *means]])


def _share_of(seeds: Callable[[str], list[Any]], part: str = "test") -> Share:
    return lambda name: share(name, seeds(name), part)


def loops() -> str:
    methods = {"`fit`": "ours"} | {loop: loop for loop in LOOPS}
    return _shares({k: _share_of(partial(runs_of, method=m)) for k, m in methods.items()})


def rivals() -> str:
    return _shares(
        {
            "Ours": _share_of(partial(runs_of, method="ours")),
            "IVON": _share_of(lambda name: rival(name, "ivon")[1]),
            "SWAG": _share_of(lambda name: rival(name, "swag")[1]),
            "MC dropout": _share_of(lambda name: tuned(name, "plain", dropout=True)[1]),
        }
    )


def rival_options() -> str:
    rows = [
        [SETTINGS[n].title, *(rival(n, method)[0] for method in ("ivon", "swag"))] for n in FULL
    ]
    return table(["", "IVON", "SWAG"], rows)


def fine_tuning() -> str:
    rows = []
    for name, setting in SETTINGS.items():
        faster = runs(Results("deep").read(), f"{name}/all_rows, lr={2 * setting.lr:g}")
        methods = runs_of(name, "plain"), runs_of(name, "all_rows"), faster, runs_of(name, "ours")
        for score, label, worst in (("nll", "NLL", max), ("accuracy", "accuracy", min)):
            cells = (
                f"{column(seeds, 'test', score)} ({worst(run['test'][score] for run in seeds):.3f})"
                for seeds in methods
            )
            rows += [[f"{setting.title}, {label}", *cells]] if setting.pretrained else []
    return table(["", "AdamW, the same rows", "All rows", "And twice the rate", "Ours"], rows)


def ablation() -> str:
    options = {"K = 1": ", num_components=1", "No σ": ", sigma=1e-06", "No average": ", average=0"}
    ours = partial(runs_of, method="ours")
    columns = {"Default": _share_of(ours), "Its mean network": _share_of(ours, "mean network")}
    return _shares(columns | {k: _share_of(partial(ours, options=v)) for k, v in options.items()})


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "accuracy": lambda: _by_method("test", "accuracy"),
    "corrupted": lambda: _by_method("corrupted", "nll"),
    "best-rates": best_rates,
    "ablation": ablation,
    "loops": loops,
    "rivals": rivals,
    "rival-options": rival_options,
    "fine-tuning": fine_tuning,
}
