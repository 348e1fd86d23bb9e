"""The tables of time and memory."""

from collections.abc import Callable
from typing import Any

from .memory import METHODS
from .results import Results, table


def with_range(measured: dict[str, Any], name: str = "ours") -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(measured["ratio"][name], *measured["range"][name])


def ratio(key: str, name: str, over: str | None = None) -> str:
    measured = Results("speed").read()[key]
    return (
        f"{measured['ratio'][name] / measured['ratio'][over]:.2f}"
        if over
        else with_range(measured, name)
    )


def cases(prefix: str) -> list[str]:
    return [key for key in Results("speed").read() if key.startswith(f"{prefix}/")]


def fit_speed() -> str:
    return table(["Network", "Default"], [[key[4:], ratio(key, "ours")] for key in cases("fit")])


def epoch_speed() -> str:
    return table(["", "Default"], [[key[6:], ratio(key, "ours")] for key in cases("epoch")])


def svi_speed() -> str:
    names = [
        "ours",
        "AutoDelta, patch",
        "AutoNormal, patch",
        "AutoNormal, all weights",
        "bayesian-torch",
    ]
    rows = [
        [key[4:], *(ratio(key, n, "plain") for n in names), ratio(key, *names[:2])]
        for key in cases("svi")
    ]
    return table(["Network", "Ours", *names[1:], "Ours over AutoDelta"], rows)


def compiled_speed() -> str:
    pairs = [
        ("plain compiled", "plain"),
        ("ours", "plain"),
        ("ours compiled", "plain"),
        ("ours compiled", "plain compiled"),
    ]
    rows = [[key[8:], *(ratio(key, *pair) for pair in pairs)] for key in cases("compile")]
    return table(
        ["Network", "Plain, compiled", "Ours", "Ours, compiled", "Ours over plain, both compiled"],
        rows,
    )


def predict_speed() -> str:
    rows = [[key[8:], ratio(key, "ours"), ratio(key, "ensemble")] for key in cases("predict")]
    return table(["Network", "Default `predict`", "Ensemble of 5"], rows)


def serving() -> str:
    rows = [
        [
            case,
            f"{measured['rows']} row" + "s" * (measured["rows"] > 1),
            *(with_range(measured[runtime]) for runtime in ("eager", "onnx")),
            "{pt2:.2f}, {onnx:.2f}".format(**measured["size"]),
        ]
        for case, measured in Results("serving").read().items()
        if case != "hardware"
    ]
    return table(
        [
            "One row of",
            "Against a plain pass of",
            "In torch",
            "In ONNX Runtime",
            "File: `.pt2`, `.onnx`",
        ],
        rows,
    )


def memory() -> str:
    peaks, rows = Results("memory").read(), []
    for depth in (18, 50):
        plain, *others = (peaks[f"training/{depth}/{m}"] for m in METHODS)
        shown = [f"{peak:.0f} ({peak / plain:.2f}×)" for peak in others]
        rows.append([f"ResNet-{depth}", f"{plain:.0f}", *shown])
    return table(
        ["Peak MiB", "Plain torch", "Default", "`average=False`", "AutoNormal, all weights"], rows
    )


TABLES: dict[str, Callable[[], str]] = {
    function.__name__.replace("_", "-"): function
    for function in (
        fit_speed,
        epoch_speed,
        svi_speed,
        compiled_speed,
        predict_speed,
        serving,
        memory,
    )
}
