"""Tune every method on validation images, then score it on the test set. Resumable.

    python -m benchmarks.images --setting 10k
    python -m benchmarks.images --setting 60k
    python -m benchmarks.images --setting 60k --name c10 --dataset cifar10 --data DIR \\
        --network cifar-resnet20 --epochs 100 --device cuda

Several copies of one command share the work between them.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..results import RESULTS, Results
from . import methods
from .data import DATASETS, load_splits
from .grids import GRIDS, METHODS, TUNED, Options, tuned_as
from .problem import NETWORKS, Problem
from .scoring import score_test, score_validation

SETTINGS: dict[str, dict[str, Any]] = {
    "10k": {"train": 10_000, "validation": 10_000, "epochs": 15, "seeds": 3, "augment": False},
    "60k": {"train": None, "validation": 2000, "epochs": 15, "seeds": 1, "augment": True}
    | {"weight_decay": 1e-4, "grid": "short"},
}


def tune(problem: Problem, results: Results, grid: dict[str, list[Options]]) -> dict[str, Options]:
    """Each method's candidate with the lowest validation NLL, at seed 0."""

    def trial(name: str, options: Options) -> dict[str, float]:
        fitted = TUNED[name](problem, 0, **options)
        torch.manual_seed(0)
        return score_validation(fitted.log_probs, problem.splits)

    def key(name: str, options: Options) -> str:
        return f"tune/{name}/{json.dumps(options)}"

    scores = results.ensure_all({key(n, o): partial(trial, n, o) for n in grid for o in grid[n]})
    return {n: min(grid[n], key=lambda o, n=n: scores[key(n, o)]["nll"]) for n in grid}


def tested(problem: Problem, method: Callable[..., methods.Fitted], seed: int, options: Any) -> Any:
    fitted = method(problem, seed, **options)
    torch.manual_seed(seed)
    return score_test(fitted.log_probs, problem.splits) | {
        "options": options,
        "parameters": fitted.parameters,
        "train_seconds": fitted.train_seconds,
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--setting", choices=SETTINGS, default="10k", help="defaults for the options below")
    add("--name", help="of the results file; needed if any other option changes the problem")
    add("--dataset", choices=DATASETS, default="fashion-mnist")
    add("--data", type=Path, help="the data set's folder")
    add("--network", default="small", help=NETWORKS)
    for option in ("train", "validation", "epochs", "seeds"):
        add(f"--{option}", type=int)
    add("--weight-decay", type=float)
    add("--augment", action=argparse.BooleanOptionalAction)
    add("--grid", choices=GRIDS, default="full", help="the candidates to tune among")
    add("--batch-size", type=int, default=128)
    add("--size", type=int, default=224, help="the side to which a folder's images are brought")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="METHOD")
    add("--device", default="cpu")
    add("--workers", type=int, default=0)
    add("--threads", type=int, default=1)
    add("--results", type=Path, default=RESULTS)
    parser.set_defaults(**SETTINGS[parser.parse_args(argv).setting])
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    name = f"images-{args.name or args.setting}"
    results = Results(name, args.results)
    sizes = ("train", "validation", "epochs", "batch_size", "size")
    fixed = ("dataset", "network", "augment", "weight_decay", "grid", *sizes)
    described = {option: getattr(args, option) for option in fixed}
    splits = load_splits(
        args.dataset,
        args.data,
        num_train=args.train,
        num_validation=args.validation,
        augment=args.augment,
        size=args.size,
    )
    if results.ensure("problem", lambda: described) != described:
        raise SystemExit(f"{results.path} holds another problem's results. Pass a new --name.")
    problem = Problem(
        name,
        splits,
        args.network,
        args.epochs,
        args.batch_size,
        args.weight_decay,
        args.device,
        args.workers,
    )

    grid = GRIDS[args.grid]
    source = {method: tuned_as(method, grid) for method in args.methods}
    chosen = tune(problem, results, {name: grid[name] for name in source.values()})
    jobs = {}
    for seed in range(args.seeds):
        for method in args.methods:
            function, options = TUNED[method], chosen[source[method]]
            jobs[f"test/{method}/{seed}"] = partial(tested, problem, function, seed, options)
    results.ensure_all(jobs)


if __name__ == "__main__":
    main()
