"""Measure ``retrofit``, the bands after ``fit``, and ``unfamiliarity``.

python -m benchmarks.retrofit --data DIR [--only PATTERN]
"""

import argparse
import itertools
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..results import Results
from ..tabular.data import UCI
from . import alarms, bands, classes, cost, decisions, tables
from .regressions import ACTIVATIONS, CURVES
from .tasks import CLASSIFIERS

SEEDS, ACTIVE_SEEDS = range(3), range(5)


def jobs(folder: Path) -> dict[str, Callable[[], Any]]:
    by_key: dict[str, Callable[[], Any]] = {}
    for method, curve, activation, seed in itertools.product(
        tables.BANDS, CURVES, ACTIVATIONS, SEEDS
    ):
        job = partial(bands.curve_scores, method, curve, activation, seed)
        by_key[f"curves/{method}/{activation}/{curve} {seed}"] = job
    methods = dict.fromkeys(method for method, _ in tables.REGRESSORS.values())
    for method, gap, name, seed in itertools.product(methods, (True, False), UCI, SEEDS):
        job = partial(bands.table_scores, method, name, folder, seed, gap)
        by_key[f"{'gap' if gap else 'ordinary'}/{method}/{name}/{seed}"] = job
    for name, seed in itertools.product(CLASSIFIERS, SEEDS):
        by_key[f"classes/baselines/{name}/{seed}"] = partial(classes.baselines, name, folder, seed)
        for method, held in (("retrofit", True), ("no holdout", False)):
            by_key[f"classes/{method}/{name}/{seed}"] = partial(
                classes.ours, name, folder, seed, held
            )
    for name, seed in itertools.product(alarms.TASKS, SEEDS):
        by_key[f"alarms/{name}/{seed}"] = partial(alarms.false_alarms, name, folder, seed)
    for seed in ACTIVE_SEEDS:
        for name, choice in itertools.product(tables.ACTIVE, tables.CHOICES):
            by_key[f"active/{choice}/{name}/{seed}"] = partial(
                decisions.active, name, choice, folder, seed
            )
    for seed, name, choice in itertools.product(SEEDS, tables.BANDITS, tables.POLICIES):
        by_key[f"bandit/{choice}/{name}/{seed}"] = partial(decisions.bandit, name, choice, seed)
    by_key |= {f"cost/{name}": partial(cost.costs, name, folder) for name in cost.CASES}
    return by_key | {f"after fit/{n}": partial(cost.after_fit, n, folder) for n in tables.FITTED}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds uci, clinc150 and cifar-100"
    )
    parser.add_argument("--only", default="", help="a regular expression for the results' keys")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    chosen = {key: job for key, job in jobs(options.data).items() if re.search(options.only, key)}
    Results("retrofit").ensure_all(chosen)


if __name__ == "__main__":
    main()
