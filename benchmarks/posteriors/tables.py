"""The tables of docs/posterior-results.md."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

from ..results import Results, column, runs, table

CLOSE, FAR = 0.06, 0.15
JAX = ("NumPyro NUTS", "Pathfinder")


def section(prefix: str) -> dict[str, Any]:
    results = Results("posteriors").read()
    return {k.partition("/")[2]: v for k, v in results.items() if k.startswith(f"{prefix}/")}


def our_runs() -> dict[str, list[dict[str, Any]]]:
    found = section("ours")
    return {name: runs(found, name) for name in dict.fromkeys(k.rpartition("/")[0] for k in found)}


def short(value: float) -> str:
    return f"{value:.3f}" if value < 1 else f"{value:.1f}" if value < 100 else "over 100"


def distances() -> str:
    names = ["AutoNormal", "AutoMultivariateNormal", "Pathfinder", "NumPyro NUTS"]
    rows, ours, jax = [], our_runs(), section("jax")
    for name, own in section("rivals").items():
        found = own["distance"] | jax[name]["distance"]
        rows.append(
            [name, own["size"], column(ours[name], "distance"), *(short(found[n]) for n in names)]
        )
    return table(["Distance", "Latents", "Ours", *names], rows)


def costs() -> str:
    rows, jax = [], section("jax")
    for name, own in section("rivals").items():
        times = {"Pyro NUTS": own["seconds"]} | dict.fromkeys(JAX, jax[name]["seconds"])
        ratios = [f"{each[key] / each['Ours']:.1f}×" for key, each in times.items()]
        ratios[0] = ratios[0] if own["finished"] else f"over {ratios[0]}"
        loo = jax[name]["loo"]
        gap = "{:+.2f} ({:.1f})".format(*loo).replace("-", "−") if loo else ""
        rows.append([name, f"{own['seconds']['Ours']:.1f}", *ratios, gap])
    return table(["", "Ours, s", "Pyro NUTS", *JAX, "`az.loo` less NUTS's (its SE)"], rows)


def hard() -> str:
    usual = section("rivals")
    rows = [
        [
            name,
            column(own, "distance"),
            column(own, "resampled"),
            f"{fmean(r['seconds'] for r in own):.1f}",
            ", ".join(r["verdict"] for r in own),
        ]
        for name, own in our_runs().items()
        if name not in usual
    ]
    return table(["", "Distance", "Resampled", "Seconds", "Verdicts"], rows)


def verdicts() -> str:
    fits = section("ours").values()
    counts = Counter(
        ((fit["distance"] > CLOSE) + (fit["distance"] > FAR), fit["verdict"]) for fit in fits
    )
    bands, kinds = (
        (f"at most {CLOSE}", f"{CLOSE} to {FAR}", f"over {FAR}"),
        ("good", "resample", "poor"),
    )
    rows = [[band, *(counts[i, kind] for kind in kinds)] for i, band in enumerate(bands)]
    return table(["Fits whose distance is", *(f'`"{kind}"`' for kind in kinds)], rows)


def modes() -> str:
    found = section("modes")
    shares = list(dict.fromkeys(key.partition("/")[0] for key in found))
    means = [column([{"mass": mass} for mass in runs(found, share)], "mass") for share in shares]
    return table(["True mass of the upper mode", *shares], [["The guide's", *means]])


def scale() -> str:
    found = section("scale")
    order = sorted(found, key=lambda name: (name.split()[1], len(name)))
    rows = [
        [
            name,
            f"{own['seconds']:.1f}",
            f"{own['MiB']:.0f}",
            "yes" if own["converged"] else "no",
            short(own["distance"]) if "distance" in own else "",
        ]
        for name, own in ((name, found[name]) for name in order)
    ]
    return table(["", "Seconds", "Peak memory added, MiB", "Converged", "Distance"], rows)


def gap() -> str:
    widths = Results("posteriors").read()["gap"]
    rows = [[name, *(f"{width:.2f}" for width in own.values())] for name, own in widths.items()]
    return table(["Width of the 90% band", "On the data", "In the gap", "Beyond"], rows)


TABLES: dict[str, Callable[[], str]] = {
    f"posterior-{each.__name__}": each
    for each in (distances, costs, hard, verdicts, modes, scale, gap)
}
