"""The tables of the deep and pretrained networks."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from ..results import Results, column, runs, table
from .tasks import ENSEMBLE, OURS, PLAIN, SETTINGS

TITLES = {
    "fashion": "ResNet-6, Fashion-MNIST",
    "resnet32-short": "ResNet-32, 15 epochs",
    "resnet32-long": "ResNet-32, 30 epochs",
    "resnet110": "ResNet-110",
    "signals": "MNIST-1D",
    "minilm": "Pretrained MiniLM",
    "resnet18": "Pretrained ResNet-18",
}


def _found(name: str) -> dict[str, list[Any]]:
    results = Results("deep").read()
    each = {method: runs(results, f"{name}/{method}") for method in SETTINGS[name].methods}
    return {method: own for method, own in each.items() if own}


def _cooled(own: list[Any], metric: str) -> list[float]:
    return [run.get("cooled", run["plain"])[metric] for run in own]


def scores(*names: str, auroc: bool = False) -> str:
    rows = []
    for name in names:
        found = _found(name)
        for number, (method, own) in enumerate(found.items()):
            raw = "cooled" in own[0]
            cells = [column(own, "plain", "accuracy")]
            for metric in ("nll", "ece", *["auroc"] * auroc):
                before = f" ({fmean(run['plain'][metric] for run in own):.3f})" * raw
                cells.append(column(_cooled(own, metric)) + before)
            rows.append([TITLES[name] * (not number), method, *cells])
    return table(["", "Method", "Accuracy", "NLL", "ECE", *["AUROC"] * auroc], rows)


def _time(name: str, method: str) -> str:
    ratio = Results("deep").read().get(f"time/{name}/{method}")
    return "" if ratio is None else f"{ratio:.2f}×"


def shares() -> str:
    rows = []
    for name in TITLES:
        found = _found(name)
        for method in (m for m in found if ENSEMBLE in found and m not in (PLAIN, ENSEMBLE)):
            own = fmean(_cooled(found[method], "nll"))
            raw = [fmean(run["plain"]["nll"] for run in found[m]) for m in (PLAIN, ENSEMBLE)]
            cooled = [fmean(_cooled(found[m], "nll")) for m in (PLAIN, ENSEMBLE)]
            each = (
                f"{(one - own) / (one - five):.0%}".replace("-0%", "0%").replace("-", "−")
                for one, five in (cooled, raw)
            )
            rows.append([TITLES[name], method, *each, _time(name, method)])
    return table(["", "Method", "Baselines with a temperature", "Without", "Training time"], rows)


def headline() -> str:
    rows = []
    for name, title in TITLES.items():
        found = _found(name)
        if OURS in found:
            nll = (
                column(_cooled(found[m], "nll")) if m in found else ""
                for m in (PLAIN, OURS, ENSEMBLE)
            )
            accuracy = " → ".join(
                f"{fmean(_cooled(found[m], 'accuracy')):.3f}" for m in (PLAIN, OURS)
            )
            cost = Results("deep").read()[f"cost/{name}"]
            costs = f"{cost['step']:.2f}×, 5×", f"{cost['ours']:.1f}×, {cost['ensemble']:.1f}×"
            rows.append([title, *nll, accuracy, *costs])
    header = ["", "NLL, plain", "Ours", ENSEMBLE, "Accuracy, plain → ours"]
    return table([*header, "Training: ours, ensemble", "Prediction: ours, ensemble"], rows)


def one_pass() -> str:
    rows = []
    for name, title in TITLES.items():
        if own := runs(Results("deep").read(), f"one-pass/{name}"):
            for kind, label in (("five", "Five draws"), ("one", "One pass")):
                cells = (column(own, kind, metric) for metric in ("accuracy", "nll", "ece"))
                rows.append([title * (kind == "five"), label, *cells])
    return table(["", "", "Accuracy", "NLL", "ECE"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "from-scratch": partial(scores, *list(TITLES)[:5]),
    "fine-tuned": partial(scores, "minilm", "resnet18", auroc=True),
    "shares": shares,
    "one-pass": one_pass,
}
