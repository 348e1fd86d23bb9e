"""Train and score each method at three seeds. Several copies of one command share the work.

    python -m benchmarks.deep --data DIR
    python -m benchmarks.deep --data DIR --settings minilm resnet18

DIR holds cifar-100/subset.npz, clinc150/data_small.json and uci/; docs/deep.md describes them.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ..results import SCRATCH, Results, lock
from . import methods
from .tasks import SETTINGS, Task

SEEDS, MEMBERS = 3, 5
RATES, DROPOUT_RATES = (0.3, 1, 3), (0.03, 0.1, 0.2)
ABLATIONS = {
    "K = 1": {"num_components": 1},
    "no σ": {"sigma": 1e-6},
    "no average": {"average": False},
}
STAGES = ("main", "dropout", "ablation", "rates", "time")


@dataclass
class Benchmark:
    name: str
    folder: Path
    results: Results

    @cached_property
    def task(self) -> Task:
        return SETTINGS[self.name].load(self.folder)

    def outputs(self, seed: int, lr: float, dropout: float = 0.0) -> dict[str, torch.Tensor]:
        """Of a plain run, which is trained once however often it is used."""
        path = SCRATCH / "deep" / f"{self.name},{seed},{lr:g},{dropout:g}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock(str(path)):
            if not path.exists():
                task = self.task
                torch.manual_seed(seed)
                torch.save(methods.plain(task, SETTINGS[self.name], lr, dropout), path)
        return torch.load(path)

    def plain(self, seed: int, **options: float) -> dict[str, Any]:
        return methods.calibrated_scores(self.task, self.outputs(seed, **options))

    def ensemble(self, lr: float) -> dict[str, Any]:
        runs = [self.outputs(seed, lr) for seed in range(MEMBERS)]
        joined = {part: torch.cat([run[part] for run in runs]) for part in runs[0]}
        return methods.calibrated_scores(self.task, joined)

    def ours(self, seed: int, **options: Any) -> dict[str, Any]:
        task, setting = self.task, SETTINGS[self.name]
        torch.manual_seed(seed)
        return methods.ours(task, setting, tuning=setting.full and seed == 0, **options)

    def jobs(self, method: Callable[..., Any], seeds: int, **options: Any) -> dict[str, Any]:
        label = ", ".join([method.__name__, *(f"{k}={v:g}" for k, v in options.items())])
        return {f"{self.name}/{label}/{i}": partial(method, i, **options) for i in range(seeds)}

    def run(self, jobs: dict[str, Any]) -> None:
        for key, job in jobs.items():
            self.results.ensure(key, job, wait=False)

    def tune(self, method: Callable[..., Any], candidates: list[dict[str, float]]) -> None:
        """Give every seed to the candidate with the best validation NLL at the first."""
        jobs = {k: job for each in candidates for k, job in self.jobs(method, 1, **each).items()}
        scores = [run["validation"]["nll"] for run in self.results.ensure_all(jobs).values()]
        self.run(self.jobs(method, SEEDS, **candidates[scores.index(min(scores))]))

    def stage(self, stage: str) -> None:
        setting = SETTINGS[self.name]
        lr = setting.lr
        if stage == "main":
            self.run(self.jobs(self.plain, MEMBERS if setting.full else SEEDS, lr=lr))
            self.run(self.jobs(self.ours, SEEDS, lr=lr))
            self.run(
                {f"{self.name}/ensemble/0": partial(self.ensemble, lr)} if setting.full else {}
            )
        elif stage == "time":
            self.run({f"{self.name}/time/0": lambda: methods.time_ratio(self.task, setting)})
        elif setting.full and stage == "dropout":
            self.tune(self.plain, [{"lr": lr, "dropout": rate} for rate in DROPOUT_RATES])
        elif setting.full and stage == "ablation":
            for options in ABLATIONS.values():
                self.run(self.jobs(self.ours, SEEDS, lr=lr, **options))
        elif setting.full:
            for method in (self.plain, self.ours):
                self.tune(method, [{"lr": lr * factor} for factor in RATES])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    each = [Benchmark(name, args.data, Results("deep")) for name in args.settings]
    for stage in args.stages:
        for benchmark in each:
            benchmark.stage(stage)


if __name__ == "__main__":
    main()
