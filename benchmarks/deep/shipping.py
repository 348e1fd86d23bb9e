"""What each setting costs, and what one pass loses.

python -m benchmarks.deep.shipping --data DIR one-pass
python -m benchmarks.deep.shipping --data DIR cost     # alone, on a quiet machine
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift
from pyro_empatch.deployment import one_pass

from ..results import Results
from ..speed import prediction, step_ratio
from .tasks import SETTINGS

SEEDS = {"signals": 3, "fashion": 3, "resnet32-long": 1}


def cost(name: str, folder: Path) -> dict[str, float]:
    task, size = SETTINGS[name].load(folder), SETTINGS[name].batch_size
    x, y = (part[: 2 * size] for part in task.train)
    step = step_ratio(task.build, x, y, size, 7)["ratio"]["ours"]
    return {"step": step} | prediction(task.build, task.test[0][:size], 5)["ratio"]


def condensed(name: str, folder: Path, seed: int) -> dict[str, Any]:
    setting, options = SETTINGS[name], Results("deep").read()[f"{name}/Ours/0"]["options"]
    task = setting.load(folder)
    torch.manual_seed(seed)
    model = lift(task.build(), "categorical", num_data=len(task.train[1]))
    guide = EnsemblePatchGuide(model)
    recipe = {"epochs": setting.epochs, "batch_size": setting.batch_size, "progress": False}
    fit(model, guide, task.train, **recipe, **options)
    single = one_pass(model, guide, tuple(part[:1000] for part in task.validation))
    return {"five": evaluate(model, guide, task.test), "one": evaluate(*single, task.test)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("work", choices=["cost", "one-pass"])
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    if args.work == "cost":
        jobs = {f"cost/{name}": partial(cost, name, args.data) for name in SETTINGS}
    else:
        torch.set_num_threads(1)
        jobs = {
            f"one-pass/{name}/{seed}": partial(condensed, name, args.data, seed)
            for name, seeds in SEEDS.items()
            for seed in range(seeds)
        }
    Results("deep").ensure_all(jobs)


if __name__ == "__main__":
    main()
