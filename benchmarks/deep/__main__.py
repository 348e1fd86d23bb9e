"""Train and score each method at three seeds. Several copies of one command share the work.

    python -m benchmarks.deep --data DIR
    python -m benchmarks.deep --data DIR --settings minilm resnet18

DIR holds cifar-100/subset.npz and clinc150/data_small.json; docs/deep.md describes them.
"""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc

from ..images.scoring import metrics
from ..results import SCRATCH, Results, lock
from . import methods
from .tasks import ENSEMBLE, LEAN, OURS, PEER, PLAIN, RETROFIT, SETTINGS

SEEDS, POOL = 3, 5
TIMED = ("fashion", "resnet32-short")
PEER_SCALES = (0.1, 0.3)
TRAINERS = {
    PLAIN: methods.plain,
    PEER: methods.batch_ensemble,
    OURS: methods.ours,
    LEAN: functools.partial(methods.ours, gains=None),
    RETROFIT: methods.retrofit,
}


@functools.cache
def task_of(name: str, folder: Path) -> Any:
    return SETTINGS[name].load(folder)


def trained(name: str, folder: Path, method: str, seed: int, options: dict[str, float]) -> Any:
    """A run's logits on each part of the data. It is trained once, however often it is used."""
    path = SCRATCH / "deep" / f"{name},{method},{seed},{list(options.values())}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock(str(path)):
        if not path.exists():
            task = task_of(name, folder)
            torch.manual_seed(seed)
            run = TRAINERS[method](task, SETTINGS[name], **options)
            inputs = {"test": task.test[0], "unfamiliar": task.unfamiliar}
            if method in (PLAIN, PEER) or len(SETTINGS[name].rates) > 1:
                inputs["validation"] = task.validation[0]
            with torch.no_grad():
                logits = {
                    part: torch.cat([run.logits(rows) for rows in x.split(200)], 1)
                    for part, x in inputs.items()
                    if x is not None
                }
            torch.save({"logits": logits, "seconds": run.seconds, **run.notes}, path)
    return torch.load(path)


def members(name: str, folder: Path, method: str, seed: int, options: dict[str, float]) -> Any:
    if method != ENSEMBLE:
        return trained(name, folder, method, seed, options)
    runs = [trained(name, folder, PLAIN, seed + i, options) for i in range(POOL)]
    logits = {part: torch.cat([run["logits"][part] for run in runs]) for part in runs[0]["logits"]}
    return {"logits": logits, "seconds": sum(run["seconds"] for run in runs)}


def mixed(logits: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(-1).logsumexp(0) - math.log(len(logits))


def cooled(logits: Tensor, y: Tensor) -> Any:
    nll = torch.nn.functional.nll_loss
    return minimize_scalar(lambda t: float(nll(mixed(logits, t), y)), bounds=(0.05, 20))


def score(name: str, folder: Path, method: str, seed: int, options: dict[str, float]) -> Any:
    run, task = members(name, folder, method, seed, options), task_of(name, folder)
    logits, temperatures = run.pop("logits"), {"plain": 1.0}
    if method not in (OURS, LEAN, RETROFIT):
        temperatures["cooled"] = cooled(logits["validation"], task.validation[1]).x
    for kind, temperature in temperatures.items():
        run[kind] = metrics(test := mixed(logits["test"], temperature), task.test[1])
        if "unfamiliar" in logits:
            both = torch.cat([test, mixed(logits["unfamiliar"], temperature)])
            entropy = torch.special.entr(both.exp()).sum(1)
            strange = torch.arange(len(both)) >= len(test)
            run[kind]["auroc"] = float(binary_auroc(entropy / entropy.max(), strange))
    return run | {"options": options}


def tuned(name: str, folder: Path, method: str, results: Results) -> dict[str, float]:
    """The candidate with the best validation NLL at the first seed, after any temperature."""
    candidates = [{"lr": lr} for lr in SETTINGS[name].rates]
    if method == PEER:
        candidates = [each | {"scale": scale} for each in candidates for scale in PEER_SCALES]

    def trial(options: dict[str, float]) -> float:
        logits = members(name, folder, method, 0, options)["logits"]["validation"]
        y = task_of(name, folder).validation[1]
        own = method in (OURS, LEAN)
        return metrics(mixed(logits, 1), y)["nll"] if own else cooled(logits, y).fun

    if len(candidates) == 1:
        return candidates[0]
    jobs = {f"tune/{name}/{method}/{each}": functools.partial(trial, each) for each in candidates}
    scores = list(results.ensure_all(jobs).values())
    return candidates[scores.index(min(scores))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--methods", nargs="+", choices=[*TRAINERS, ENSEMBLE])
    args, results = parser.parse_args(), Results("deep")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in args.settings:
        for method in SETTINGS[name].methods:
            if args.methods is None or method in args.methods:
                options = tuned(name, args.data, method, results)
                for seed in range(1 if method == ENSEMBLE else SEEDS):
                    job = functools.partial(score, name, args.data, method, seed, options)
                    results.ensure(f"{name}/{method}/{seed}", job, wait=False)
                if name in TIMED and method in (OURS, LEAN):
                    own = options | ({"gains": None} if method == LEAN else {})
                    given = task_of(name, args.data), SETTINGS[name]
                    job = functools.partial(methods.time_ratio, *given, **own)
                    results.ensure(f"time/{name}/{method}", job, wait=False)


if __name__ == "__main__":
    main()
