"""The tables of ``retrofit`` and of ``fit``'s Laplace pass."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from ..results import Results, column, mean_and_error, runs, table
from ..tabular.data import UCI
from . import alarms

BANDS = {
    "retrofit": "`retrofit`",
    "fit": "`fit`",
    "retrofit kronecker": '`retrofit`, `scale="kronecker"`',
    "retrofit output": '`retrofit`, `sites="output"`',
    "fit without": "`fit`, `doubt=False`",
    "laplace full": "laplace-torch, full",
    "laplace kron": "laplace-torch, KFAC",
}
REGRESSORS = {
    "The network": ("plain", "method"),
    "Ensemble of 5": ("ensemble", "method"),
    "`retrofit`": ("retrofit", "method"),
    "laplace-torch, full": ("laplace full", "method"),
    "laplace-torch, KFAC": ("laplace kron", "method"),
    "`retrofit`, no holdout": ("retrofit", "no holdout"),
    "laplace-torch, full, no holdout": ("laplace full", "no holdout"),
    "`fit`": ("fit", "method"),
    "`fit`, `doubt=False`": ("fit", "no doubt"),
}
TASKS = ("CLINC150", "Fashion-MNIST", "CIFAR-100")
ACTIVE, CHOICES = ("concrete", "energy", "digits"), ("random", "disagreement")
BANDITS, POLICIES = ("waves", "digits"), ("greedy", "ε-greedy", "Thompson")
FITTED = ("Concrete", "Fashion-MNIST", "Fashion-MNIST, MLP")


def _runs(prefix: str) -> list[Any]:
    return runs(Results("retrofit").read(), prefix)


def curves() -> str:
    rows, kinds = [], ("tanh", "ReLU", "GELU")
    for method, title in BANDS.items():
        groups = [(kind,) for kind in kinds] if method in ("retrofit", "fit") else [kinds]
        for group in groups:
            curve_runs = [run for kind in group for run in _runs(f"curves/{method}/{kind}")]
            cells = [
                column(curve_runs, "data coverage", digits=2),
                column(curve_runs, "data width", digits=2),
            ]
            for place in ("gap", "beyond"):
                ratios = [run[f"{place} width"] / run["data width"] for run in curve_runs]
                cells.append(f"{mean_and_error(ratios, 1)} ({min(ratios):.1f})")
            covered = (fmean(run[f"{p} coverage"] for run in curve_runs) for p in ("gap", "beyond"))
            name = f"{title}, {group[0]}" if len(group) == 1 else title
            rows.append([name, *cells, "{:.0%}, {:.0%}".format(*covered)])
    header = ["Coverage", "Width", "Times wider in the gap", "Times wider beyond"]
    return table(["", *header, "Curve covered: gap, beyond"], rows)


def uci(split: str) -> str:
    rows = [
        [title, *(column(_runs(f"{split}/{method}/{name}"), key, digits=2) for name in UCI)]
        for title, (method, key) in REGRESSORS.items()
    ]
    return table(["", *UCI], rows)


def nll() -> str:
    rows = {
        "The network": ("baselines", "nll", "plain"),
        "A temperature": ("baselines", "nll", "temperature"),
        "`retrofit`": ("retrofit", "nll"),
        "laplace-torch": ("baselines", "nll", "laplace"),
        "laplace-torch and a temperature": ("baselines", "nll", "laplace and temperature"),
        "`retrofit`, no holdout": ("no holdout", "nll"),
    }
    return _by_task(rows)


def false_alarms() -> str:
    methods = {"With a holdout": "retrofit", "Without": "no holdout"}
    return _by_task({title: (method, "false alarms") for title, method in methods.items()})


def few_rows() -> str:
    by_task = [_runs(f"alarms/{name}") for name in alarms.TASKS]
    rows = [
        [
            route,
            *(f"{column(own, route)} ({max(run[route] for run in own):.3f})" for own in by_task),
        ]
        for route in by_task[0][0]
    ]
    return table(["", *alarms.TASKS], rows)


def rescaled() -> str:
    kinds = _runs(f"classes/retrofit/{TASKS[0]}")[0]["rescaled"]
    return _by_task({kind.capitalize(): ("retrofit", "rescaled", kind) for kind in kinds})


def _by_task(rows: dict[str, tuple[str, ...]]) -> str:
    lines = [
        [title, *(column(_runs(f"classes/{method}/{task}"), *path) for task in TASKS)]
        for title, (method, *path) in rows.items()
    ]
    return table(["", *TASKS], lines)


def auroc() -> str:
    cases = [
        (task, kind) for task in TASKS for kind in _runs(f"classes/retrofit/{task}")[0]["auroc"]
    ]
    methods = {
        title: [[r["auroc"][k] for r in _runs(f"classes/{method}/{t}")] for t, k in cases]
        for title, method in (
            ("`unfamiliarity`", "retrofit"),
            ("The same, no holdout", "no holdout"),
        )
    }
    for name in _runs(f"classes/baselines/{TASKS[0]}")[0]["auroc"]:
        by_case = [[r["auroc"][name][k] for r in _runs(f"classes/baselines/{t}")] for t, k in cases]
        methods[name[0].upper() + name[1:]] = by_case
    rows = [
        [name, *map(mean_and_error, aurocs), f"{fmean(map(fmean, aurocs)):.3f}"]
        for name, aurocs in methods.items()
    ]
    return table(["", *(f"{task}: {kind}" for task, kind in cases), "Mean"], rows)


def decisions(prefix: str, methods: tuple[str, ...], names: tuple[str, ...]) -> str:
    rows = [[m, *(mean_and_error(_runs(f"{prefix}/{m}/{n}")) for n in names)] for m in methods]
    return table(["", *names], rows)


def cost() -> str:
    rows = [
        [
            key[5:],
            f"{c['pass']:.2g}",
            *(f"{c[n]:,.1f}" for n in ("retrofit", "laplace")),
            f"{c['predict']:,.2f}",
        ]
        for key, c in Results("retrofit").read().items()
        if key.startswith("cost/")
    ]
    return table(["", "Seconds a pass", "`retrofit`", "laplace-torch", "`predict`"], rows)


def after_fit() -> str:
    by_name = {name: Results("retrofit").read()[f"after fit/{name}"] for name in FITTED}
    rows = [
        [
            name,
            f"{c['training']:.1f}",
            f"{c['doubt']:.2f}",
            f"{c['predict']:.1f}×",
            "{:.2f}, {:.2f}".format(*c["file"]),
        ]
        for name, c in by_name.items()
    ]
    header = [
        "Training, seconds",
        "The Laplace pass, seconds",
        "`predict`",
        "File without and with, MB",
    ]
    return table(["", *header], rows)


TABLES: dict[str, Callable[[], str]] = {
    "retrofit-curves": curves,
    "retrofit-gap": partial(uci, "gap"),
    "retrofit-ordinary": partial(uci, "ordinary"),
    "retrofit-nll": nll,
    "retrofit-auroc": auroc,
    "retrofit-false-alarms": false_alarms,
    "retrofit-few-rows": few_rows,
    "retrofit-rescaled": rescaled,
    "retrofit-active": partial(decisions, "active", CHOICES, ACTIVE),
    "retrofit-bandit": partial(decisions, "bandit", POLICIES, BANDITS),
    "retrofit-cost": cost,
    "retrofit-after-fit": after_fit,
}
