"""The image benchmarks' tables and figure."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ..results import Results, column, runs, table
from .defaults import PROBLEMS
from .grids import METHODS
from .spread import CASES, GUIDES

METRICS = {"Accuracy": "accuracy", "NLL": "nll", "ECE": "ece", "Brier": "brier"}
HEADLINE = [
    "MAP",
    "MAP, temperature",
    "Last-layer Laplace",
    "AutoNormal, all weights",
    "AutoNormal, patch",
    "MC dropout",
    "Deep ensemble of 5",
    "Ours (default)",
]


def tested(name: str, methods: list[str] | None = None) -> dict[str, list[Any]]:
    results = Results(f"images-{name}").read()
    found = {m: runs(results, f"test/{m}") for m in methods or METHODS}
    return {method: own for method, own in found.items() if own}


def scores(name: str, part: str) -> str:
    found, extra = tested(name), ["AUROC"] * (part == "corrupted")
    uneven = ["Seeds"] * (len({len(own) for own in found.values()}) > 1)
    rows = [
        [method, *(len(own) for _ in uneven)]
        + [column(own, part, metric) for metric in METRICS.values()]
        + [column(own, "auroc") for _ in extra]
        for method, own in found.items()
    ]
    return table(["Method", *uneven, *METRICS, *extra], rows)


def costs(name: str) -> str:
    rows = [
        [
            method,
            ", ".join(f"{k}={v}" for k, v in own[0]["options"].items() if not isinstance(v, str)),
            f"{own[0]['parameters']:,}",
            *(
                f"{fmean(run[key] for run in own):.1f}"
                for key in ("train_seconds", "predict_seconds")
            ),
        ]
        for method, own in tested(name).items()
    ]
    return table(["Method", "Settings", "Parameters", "Training, s", "Prediction, s"], rows)


def headline() -> str:
    found = tested("10k", HEADLINE)
    base = found["MAP"][0]["parameters"]
    rows = [
        [
            method,
            *(column(own, "clean", metric) for metric in ("accuracy", "nll", "ece")),
            column(own, "corrupted", "nll", digits=2),
            f"{own[0]['parameters'] / base:.2f}×",
        ]
        for method, own in found.items()
    ]
    return table(["Method", "Accuracy", "NLL", "ECE", "Corrupted NLL", "Parameters"], rows)


def defaults(*wanted: str) -> str:
    """Each of ``wanted`` is a variant, or a variant and a later change to it, as in "a: b"."""
    results = Results("defaults").read()

    def cell(problem: str, name: str) -> str:
        variant, _, change = name.partition(": ")
        own = [run[change] for run in runs(results, f"{problem}/{variant}")]
        keys = {"nll": 3, "ece": 3, "corrupted_nll": 2}
        shown = [
            f"{fmean(r[k] for r in own):.{n}f}" for k, n in keys.items() if own and k in own[0]
        ]
        return " / ".join(shown)

    return table(["", *PROBLEMS], [[name, *(cell(p, name) for p in PROBLEMS)] for name in wanted])


def deep() -> str:
    results, epochs = Results("deep").read(), (1, 4, 8, 16)
    rows = [
        [
            name,
            " → ".join(f"{run['nll'][epoch - 1]:.2f}" for epoch in epochs),
            "{0[median]:.3f} → {1[median]:.3f} (least {1[least]:.3f})".format(
                run["spread"][0], run["spread"][-1]
            ),
            "{accuracy:.3f} / {nll:.3f}".format(**run["validation"]),
        ]
        for name, run in results.items()
        if name != "hardware"
    ]
    training = f"Training NLL, epochs {', '.join(map(str, epochs))}"
    return table(["", training, "Spread of the gains", "Validation accuracy / NLL"], rows)


def spread() -> str:
    results = Results("spread").read()
    keys = {"accuracy": 3, "nll": 3, "ece": 3, "corrupted_nll": 2}
    rows = [
        [case, name, *(column(own, key, digits=digits) for key, digits in keys.items())]
        for case in CASES
        for name in GUIDES
        if (own := runs(results, f"{case}/{name}"))
    ]
    return table(["Case", "Guide", "Accuracy", "NLL", "ECE", "Corrupted NLL"], rows)


def draw_severity(path: Path) -> None:
    import matplotlib.pyplot as plt

    from pyro_empatch.diagnostics import plot_severity

    levels = {
        method: [
            {metric: fmean(seed[metric] for seed in level) for metric in METRICS.values()}
            for level in zip(*([run["clean"], *run["by_severity"]] for run in own), strict=True)
        ]
        for method, own in tested("10k", HEADLINE).items()
    }
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    for ax, title in zip(axes, ("NLL", "ECE", "Accuracy"), strict=True):
        plot_severity(levels, METRICS[title], ax=ax).set_ylabel(title)
        ax.lines[-1].set(color="black", linewidth=2.5)
        ax.legend(fontsize=8).set_visible(ax is axes[0])
    figure.savefig(path, dpi=80)


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "deep": deep,
    "spread": spread,
    **{f"{n}-{p}": partial(scores, n, p) for n in ("10k", "60k") for p in ("clean", "corrupted")},
    **{f"{name}-costs": partial(costs, name) for name in ("10k", "60k")},
    "defaults": partial(
        defaults,
        *("default", "K=1", "K=3", "K=10"),
        *("init_spread=0.25", "init_spread=0.65", "shifts spread too"),
        *("patch_lr=0.1·lr", "patch_lr=lr", "joint", "unit", "element"),
        *("with dropout 0.1", "default: temperature"),
        *("stock SVI, constant 0.003", "stock SVI, constant 0.003, K=1"),
    ),
    "statistics": partial(
        defaults,
        *("default", "default: re-estimated", "layer, per step", "layer, per step: re-estimated"),
        *("joint", "joint, per step", "joint, per step: shared statistics"),
        *("joint, per step: re-estimated", "joint, per step, idle components held"),
    ),
    "draws": partial(
        defaults,
        *(f"default: {n} {kind}draws" for n in (5, 10, 30, 100) for kind in ("", "independent ")),
    ),
}
