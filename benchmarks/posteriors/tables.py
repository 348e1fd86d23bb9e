"""The tables of docs/posterior-results.md."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

from ..results import Results, column, mean_and_error, runs, table
from .analyses import UNSEEN, analysis_cases
from .swap import RATES

CLOSE, FAR = 0.1, 0.2


def section(prefix: str) -> dict[str, Any]:
    results = Results("posteriors").read()
    return {k.partition("/")[2]: v for k, v in results.items() if k.startswith(f"{prefix}/")}


def short(value: float) -> str:
    return f"{value:.2f}" if value < 10 else "over 10"


def marked(name: str) -> str:
    return name + " †" * (name not in UNSEEN)


def chains() -> str:
    rows = []
    for name in analysis_cases():
        guide, sampled = section("guide")[f"{name}/0"], runs(section("chains"), name)
        worst, failed = (
            max(run["distance"] for run in sampled),
            sum(not r["converged"] for r in sampled),
        )
        first = [marked(name), sampled[0]["latents"], short(guide["distance"]), guide["verdict"]]
        converged = f"{len(sampled) - failed} of {len(sampled)}"
        rows.append([*first, f"{guide['seconds']:.0f}", short(worst), converged])
    head = ["", "Latents", "The guide", "Its verdict", "Seconds", "`sample`, at worst", "Converged"]
    return table(head, rows)


def times() -> str:
    rows, of_numpyro, of_pyro = [], dict[str, float](), dict[str, float]()
    for name in analysis_cases():
        ours, nuts = runs(section("chains"), name), section("numpyro")[name]
        seconds, over = fmean(run["seconds"] for run in ours), "over " * (not nuts["reached"])
        of_numpyro[name], pyros = seconds / nuts["seconds"], ["cannot run", ""]
        if (step := section("pyro")[name]) is not None:
            of_pyro[name] = seconds / (nuts["steps"] * step)
            pyros = [f"{over}{nuts['steps'] * step:,.0f}", f"{of_pyro[name]:.3f}"]
        pie = section("nutpie").get(name)
        rivals = [f"{over}{nuts['seconds']:.1f}", f"{pie['seconds']:.0f}" if pie else "not run"]
        own = [marked(name), column(ours, "seconds", digits=1)]
        worst = max(run["seconds"] for run in ours) / nuts["seconds"]
        rows.append([*own, *rivals, pyros[0], f"{of_numpyro[name]:.2f} ({worst:.2f})", pyros[1]])
    groups = {"those marked †": (True,), "the others": (False,), "all": (True, False)}
    for label, tuned in groups.items():
        numpyros, pyros_median = (
            median(ratio for name, ratio in ratios.items() if (name not in UNSEEN) in tuned)
            for ratios in (of_numpyro, of_pyro)
        )
        rows.append(
            [f"Median of {label}", "", "", "", "", f"{numpyros:.2f}", f"{pyros_median:.3f}"]
        )
    head = ["Seconds", "Ours", "NumPyro", "nutpie", "Pyro", "Ours over NumPyro", "Ours over Pyro"]
    return table(head, rows)


def cores() -> str:
    by_run = section("cores")
    names = list(dict.fromkeys(key.partition("/")[0] for key in by_run))
    ratios = [column(runs(by_run, name), "ratio", digits=2) for name in names]
    return table(["", *names], [["Two threads over one", *ratios]])


def usual() -> str:
    fits = {key.rpartition("/")[0]: fit for key, fit in section("guide").items()}
    rows = [
        [name, short(fit["distance"]), fit["verdict"], f"{fit['seconds']:.1f}"]
        for name, fit in fits.items()
        if name not in analysis_cases()
    ]
    return table(["", "The guide", "Its verdict", "Seconds"], rows)


def verdicts() -> str:
    tuned_on = analysis_cases().keys() - UNSEEN
    fits = (fit for key, fit in section("guide").items() if key.rpartition("/")[0] not in tuned_on)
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
    by_case, kinds = section("svi"), ("Ours", "AutoMultivariateNormal", "AutoNormal")

    def at_best_rate(prefix: str) -> str:
        distances = min((runs(by_case, f"{prefix}/{rate}") for rate in RATES), key=fmean)
        return f"{short(fmean(distances))} ({short(max(distances))})"

    rows = [
        [name, *(at_best_rate(f"{name}/{kind}") for kind in kinds)]
        for name in dict.fromkeys(key.partition("/")[0] for key in by_case)
    ]
    return table(["", *kinds], rows)


def swap() -> str:
    by_run, rows = section("swap"), []
    for name in dict.fromkeys(key.partition("/")[0] for key in by_run):
        row, seconds = [name], []
        for rate in RATES:
            ours, theirs = (
                runs(by_run, f"{name}/{kind}/{rate}") for kind in ("Ours", "AutoNormal")
            )
            pairs = list(zip(ours, theirs, strict=True))
            if any(run["elbo"] is None for run in (*ours, *theirs)):
                raise ValueError(f"A run on {name!r} ended in NaN, which this table has to show.")
            gains = [own["elbo"] - other["elbo"] for own, other in pairs]
            row.append(f"{mean_and_error(gains, 1)} ({min(gains):.1f})".replace("-", "−"))
            seconds += [own["seconds"] / other["seconds"] for own, other in pairs]
        rows.append([*row, f"{median(seconds):.1f}×"])
    return table(["", *(f"Rate {rate}" for rate in RATES), "Our time"], rows)


def export() -> str:
    rows = [
        [
            name,
            f"{run['draws']:,}",
            f"{run['sample']:.1f}",
            *(f"{run[key] / run['sample']:.2f}" for key in ("export", "with prior")),
        ]
        for name, run in section("export").items()
    ]
    return table(["", "Draws", "Seconds to sample", "`to_arviz`", "With `prior=True`"], rows)


def modules() -> str:
    by_case, kinds = section("modules"), ("joint", "layer", "AutoNormal")
    rows = [
        [
            f"{task}, {label}, {part}",
            *(column(runs(by_case, f"{task}/{kind}"), part, score) for kind in kinds),
        ]
        for task in dict.fromkeys(key.partition("/")[0] for key in by_case)
        for score, label in (("nll", "NLL"), ("coverage", "coverage of 90%"))
        for part in ("calibrated", "not calibrated")
        if score in by_case[f"{task}/joint/0"][part]
    ]
    return table(["", '`coupling="joint"`', '`coupling="layer"`', "`AutoNormal`"], rows)


def modes() -> str:
    by_case = section("modes")
    shares = list(dict.fromkeys(key.partition("/")[0] for key in by_case))
    means = [column([{"mass": mass} for mass in runs(by_case, share)], "mass") for share in shares]
    return table(["True mass of the upper mode", *shares], [["The guide's", *means]])


def scale() -> str:
    by_case = section("scale")
    rows = [
        [
            name,
            f"{by_case[name]['seconds']:.1f}",
            f"{by_case[name]['MiB']:.0f}",
            "yes" if by_case[name]["converged"] else "no",
        ]
        for name in sorted(by_case, key=lambda name: (name.split()[1], len(name)))
    ]
    return table(["", "Seconds", "Peak memory added, MiB", "Converged"], rows)


def gap() -> str:
    widths = Results("posteriors").read()["gap"]
    rows = [
        [name, *(f"{width:.2f}" for width in by_place.values())]
        for name, by_place in widths.items()
    ]
    return table(["Width of the 90% band", "On the data", "In the gap", "Beyond"], rows)


def limits() -> str:
    rows = [
        [
            name,
            *(f"{seconds:.1f}" for seconds in costs["seconds"]),
            *(f"{size:.0f}" for size in costs["MiB"]),
        ]
        for name, costs in Results("limits").read().items()
        if name != "hardware"
    ]
    return table(
        ["On 1,000 rows", "Seconds for 1,000", "For 10,000", "MiB added for 1,000", "For 10,000"],
        rows,
    )


TABLES: dict[str, Callable[[], str]] = {
    f"posterior-{table.__name__}": table
    for table in (
        chains,
        times,
        cores,
        usual,
        verdicts,
        svi,
        swap,
        export,
        modules,
        modes,
        scale,
        gap,
    )
} | {"limits": limits}
