"""The tables of docs/posterior-results.md."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

from ..results import Results, column, runs, table
from .analyses import TUNED_ON, analysis_cases

CLOSE, FAR = 0.1, 0.2


def section(prefix: str) -> dict[str, Any]:
    results = Results("posteriors").read()
    return {k.partition("/")[2]: v for k, v in results.items() if k.startswith(f"{prefix}/")}


def short(value: float) -> str:
    return f"{value:.2f}" if value < 10 else "over 10"


def marked(name: str) -> str:
    return name + " †" * (name in TUNED_ON)


def chains() -> str:
    rows = []
    for name in analysis_cases():
        guide, found = section("guide")[f"{name}/0"], runs(section("chains"), name)
        distances = ", ".join(
            short(run["distance"]) + " ‡" * (not run["converged"]) for run in found
        )
        first = [marked(name), found[0]["latents"], short(guide["distance"]), guide["verdict"]]
        rows.append(
            [*first, f"{guide['seconds']:.0f}", distances, column(found, "seconds", digits=0)]
        )
    return table(
        ["", "Latents", "The guide", "Its verdict", "Seconds", "`sample`", "Seconds"], rows
    )


def times() -> str:
    rows, shares = [], dict[bool, list[float]]()
    for name in analysis_cases():
        found, nuts, pie = (
            runs(section("quick"), name),
            section("numpyro")[name],
            section("nutpie").get(name),
        )
        ratio = fmean(run["seconds"] for run in found) / nuts["seconds"]
        shares.setdefault(name in TUNED_ON, []).append(ratio)
        ours = column(found, "seconds", digits=1) + " ‡" * any(
            not run["converged"] for run in found
        )
        theirs = "over " * (not nuts["reached"]) + f"{nuts['seconds']:.1f}"
        rows.append(
            [
                marked(name),
                ours,
                theirs,
                f"{pie['seconds']:.1f}" if pie else "not run",
                f"{ratio:.2f}",
            ]
        )
    for tuned, ratios in shares.items():
        rows.append(
            [
                "Median of those marked †" if tuned else "Median of the others",
                "",
                "",
                "",
                f"{median(ratios):.2f}",
            ]
        )
    return table(["Seconds", "Ours", "NumPyro", "nutpie", "Ours over NumPyro"], rows)


def usual() -> str:
    fits = {key.rpartition("/")[0]: fit for key, fit in section("guide").items()}
    rows = [
        [name, short(fit["distance"]), fit["verdict"], f"{fit['seconds']:.1f}"]
        for name, fit in fits.items()
        if name not in analysis_cases()
    ]
    return table(["", "The guide", "Its verdict", "Seconds"], rows)


def verdicts() -> str:
    fits = (fit for key, fit in section("guide").items() if key.rpartition("/")[0] not in TUNED_ON)
    counts = Counter(
        ((fit["distance"] > CLOSE) + (fit["distance"] > FAR), fit["verdict"]) for fit in fits
    )
    bands, kinds = (
        (f"at most {CLOSE}", f"{CLOSE} to {FAR}", f"over {FAR}"),
        ("good", "resample", "poor"),
    )
    rows = [[band, *(counts[i, kind] for kind in kinds)] for i, band in enumerate(bands)]
    return table(["Fits whose distance is", *(f'`"{kind}"`' for kind in kinds)], rows)


def svi() -> str:
    found, kinds = section("svi"), ("Ours", "AutoMultivariateNormal", "AutoNormal")
    rows = [
        [name, *(short(min(runs(found, f"{name}/{kind}"))) for kind in kinds)]
        for name in dict.fromkeys(key.partition("/")[0] for key in found)
    ]
    return table(["", *kinds], rows)


def modules() -> str:
    found, kinds = section("modules"), ("joint", "layer", "AutoNormal")
    rows = [
        [
            f"{task}, {label}, {part}",
            *(column(runs(found, f"{task}/{kind}"), part, score) for kind in kinds),
        ]
        for task in dict.fromkeys(key.partition("/")[0] for key in found)
        for score, label in (("nll", "NLL"), ("coverage", "coverage of 90%"))
        for part in ("calibrated", "not calibrated")
        if score in found[f"{task}/joint/0"][part]
    ]
    return table(["", '`coupling="joint"`', '`coupling="layer"`', "`AutoNormal`"], rows)


def modes() -> str:
    found = section("modes")
    shares = list(dict.fromkeys(key.partition("/")[0] for key in found))
    means = [column([{"mass": mass} for mass in runs(found, share)], "mass") for share in shares]
    return table(["True mass of the upper mode", *shares], [["The guide's", *means]])


def scale() -> str:
    found = section("scale")
    rows = [
        [
            name,
            f"{found[name]['seconds']:.1f}",
            f"{found[name]['MiB']:.0f}",
            "yes" if found[name]["converged"] else "no",
        ]
        for name in sorted(found, key=lambda name: (name.split()[1], len(name)))
    ]
    return table(["", "Seconds", "Peak memory added, MiB", "Converged"], rows)


def gap() -> str:
    widths = Results("posteriors").read()["gap"]
    rows = [[name, *(f"{width:.2f}" for width in each.values())] for name, each in widths.items()]
    return table(["Width of the 90% band", "On the data", "In the gap", "Beyond"], rows)


def limits() -> str:
    rows = [
        [
            name,
            *(f"{each:.1f}" for each in found["seconds"]),
            *(f"{each:.0f}" for each in found["MiB"]),
        ]
        for name, found in Results("limits").read().items()
        if name != "hardware"
    ]
    return table(
        ["On 1,000 rows", "Seconds for 1,000", "For 10,000", "MiB added for 1,000", "For 10,000"],
        rows,
    )


TABLES: dict[str, Callable[[], str]] = {
    f"posterior-{each.__name__}": each
    for each in (chains, times, usual, verdicts, svi, modules, modes, scale, gap)
} | {"limits": limits}
