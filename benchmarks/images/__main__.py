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
from .problem import NETWORKS, Problem
from .scoring import score_test, score_validation

SETTINGS: dict[str, dict[str, Any]] = {
    "10k": {"train": 10_000, "validation": 3000, "epochs": 15, "seeds": 3, "augment": False},
    "60k": {"train": None, "validation": 1000, "epochs": 5, "seeds": 1, "augment": True}
    | {"weight_decay": 1e-4, "tune": False},
}

RATES = [{"lr": lr} for lr in (1e-3, 3e-3, 1e-2, 2e-2)]
GRIDS: dict[str, tuple[Callable[..., methods.Fitted], list[dict[str, Any]]]] = {
    "MAP": (methods.point_estimate, RATES),
    "MAP, temperature": (methods.temperature_scaling, RATES),
    "Last-layer Laplace": (methods.last_layer_laplace, RATES),
    "MC dropout": (
        methods.mc_dropout,
        [
            {"lr": lr, "block": block, "head": head}
            for lr, block, head in (
                (1e-2, 0, 0.3),
                (1e-2, 0.1, 0.1),
                (1e-2, 0.2, 0.2),
                (2e-2, 0.1, 0.1),
            )
        ],
    ),
    "AutoNormal, all weights": (
        partial(methods.auto_normal, sites="all"),
        [{"lr": lr, "scale": scale} for lr in (3e-3, 1e-2) for scale in (1e-4, 1e-2)],
    ),
    "AutoNormal, patch": (
        partial(methods.auto_normal, sites="patch"),
        [{"lr": lr, "scale": scale} for lr in (3e-3, 1e-2) for scale in (1e-2, 1e-1)],
    ),
    "Deep ensemble of 5": (methods.deep_ensemble, RATES[1:3]),
    "Ours (default)": (methods.ensemble_patch, [*RATES[1:], {"lr": 4e-2}]),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "Ours, joint": {"coupling": "joint"},
    "Ours, unit": {"coupling": "unit"},
    "Ours, element": {"coupling": "element"},
    "Ours, K=1": {"num_components": 1},
}
RETROFIT = "Ours, retrofit"
UNTUNED: dict[str, dict[str, Any]] = {name: {"lr": 1e-2} for name in GRIDS} | {
    "MC dropout": {"lr": 1e-2, "block": 0.1, "head": 0.1},
    "AutoNormal, all weights": {"lr": 1e-2, "scale": 1e-4},
    "AutoNormal, patch": {"lr": 1e-2, "scale": 1e-2},
}
"""For runs too long to tune: one learning rate for all, and each baseline's mildest noise."""


def tune(problem: Problem, results: Results, names: list[str]) -> dict[str, dict[str, Any]]:
    """Each method's candidate with the lowest validation NLL, at seed 0."""

    def trial(name: str, options: dict[str, Any]) -> dict[str, float]:
        return score_validation(GRIDS[name][0](problem, 0, **options).log_probs, problem.splits)

    def key(name: str, options: dict[str, Any]) -> str:
        return f"tune/{name}/{json.dumps(options)}"

    scores = results.ensure_all(
        {key(n, o): partial(trial, n, o) for n in names for o in GRIDS[n][1]}
    )
    return {n: min(GRIDS[n][1], key=lambda o, n=n: scores[key(n, o)]["nll"]) for n in names}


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
    add("--tune", action=argparse.BooleanOptionalAction, default=True, help="else use UNTUNED")
    add("--batch-size", type=int, default=128)
    add("--size", type=int, default=224, help="the side to which a folder's images are brought")
    add("--methods", nargs="+", choices=[*GRIDS, *VARIANTS, RETROFIT], metavar="METHOD")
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
    fixed = ("dataset", "network", "augment", "weight_decay", *sizes)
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

    wanted = args.methods or [*GRIDS, *VARIANTS, RETROFIT]
    needed = {"Ours (default)" if n in VARIANTS else "MAP" if n == RETROFIT else n for n in wanted}
    chosen = tune(problem, results, [n for n in GRIDS if n in needed]) if args.tune else UNTUNED
    jobs = {}
    for seed in range(args.seeds):
        for method in wanted:
            function: Callable[..., methods.Fitted]
            if method in VARIANTS:
                function, options = (
                    methods.ensemble_patch,
                    chosen["Ours (default)"] | VARIANTS[method],
                )
            elif method == RETROFIT:
                function, options = methods.retrofit, {"map_lr": chosen["MAP"]["lr"]}
            else:
                function, options = GRIDS[method][0], chosen[method]
            jobs[f"test/{method}/{seed}"] = partial(tested, problem, function, seed, options)
    results.ensure_all(jobs)


if __name__ == "__main__":
    main()
