"""Train and score each method at three seeds. Several copies of one command share the work.

    python -m benchmarks.deep --data DIR
    python -m benchmarks.deep --data DIR --settings minilm resnet18

DIR holds cifar-100/subset.npz, clinc150/data_small.json and uci/; docs/deep.md describes them.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..results import SCRATCH, Results, lock
from . import loops, methods, rivals
from .tasks import SETTINGS, Setting, Task

SEEDS, MEMBERS = 3, 5
RATES, DROPOUT_RATES = (0.3, 1, 3), (0.03, 0.1, 0.2)
IVON = {"lr": (0.3, 0.1, 1, 3, 10), "ess": (100, 10, 1000), "hessian": (0.1, 0.01, 1)}
SWAG = {"floor": (0.3, 0.1, 1, 2, 4), "scale": (0.5, 0)}
"""The values that are tried for each option in turn. The first stands until its turn comes."""
ABLATIONS = {
    "K = 1": {"num_components": 1},
    "no σ": {"sigma": 1e-6},
    "no average": {"average": False},
}
STAGES = ("plain", "main", "loops", "dropout", "rivals", "ablation", "rates", "time")
Method = Callable[..., Any]


def mean_scores(splits: Sequence[Any]) -> Any:
    """The mean of each number in like nests. Text is the first one's."""
    if isinstance(first := splits[0], dict):
        return {key: mean_scores([split[key] for split in splits]) for key in first}
    return first if isinstance(first, str) else fmean(splits)


@dataclass
class Benchmark:
    name: str
    folder: Path
    results: Results

    @property
    def setting(self) -> Setting:
        return SETTINGS[self.name]

    @cached_property
    def tasks(self) -> list[Task]:
        return self.setting.tasks(self.folder)

    def on_each_split(self, method: Method, seed: int, **options: Any) -> list[Any]:
        tasks = self.tasks
        torch.manual_seed(seed)
        return [method(task, self.setting, **options) for task in tasks]

    def scored(self, outputs: list[methods.Outputs]) -> dict[str, Any]:
        return mean_scores(list(map(methods.calibrated_scores, self.tasks, outputs)))

    def outputs(self, seed: int, lr: float, dropout: float = 0.0) -> list[methods.Outputs]:
        """Of a plain run, which is trained once however often it is used."""
        path = SCRATCH / "deep" / f"{self.name},{seed},{lr:g},{dropout:g}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock(str(path)):
            if not path.exists():
                torch.save(self.on_each_split(methods.plain, seed, lr=lr, dropout=dropout), path)
        return torch.load(path)

    def plain(self, seed: int, **options: float) -> dict[str, Any]:
        return self.scored(self.outputs(seed, **options))

    def all_rows(self, seed: int, lr: float) -> dict[str, Any]:
        return mean_scores(self.on_each_split(methods.all_rows, seed, lr=lr))

    def ensemble(self, lr: float) -> dict[str, Any]:
        members = [self.outputs(seed, lr) for seed in range(MEMBERS)]
        return self.scored([methods.stacked(list(split)) for split in zip(*members, strict=True)])

    def ivon(self, seed: int, **options: float) -> dict[str, Any]:
        return self.scored(self.on_each_split(rivals.ivon, seed, **options))

    def swag(self, seed: int, **options: float) -> dict[str, Any]:
        return self.scored(self.on_each_split(rivals.swag, seed, lr=self.setting.lr, **options))

    def ours(self, seed: int, **options: Any) -> dict[str, Any]:
        tuning = self.setting.full and seed == 0
        return mean_scores(self.on_each_split(methods.ours, seed, tuning=tuning, **options))

    def looped(self, loop: Method, seed: int) -> dict[str, Any]:
        return mean_scores(self.on_each_split(partial(loops.scores, loop), seed))

    def time(self, seed: int) -> float:
        return fmean(self.on_each_split(methods.time_ratio, seed))

    def jobs(self, method: Method, seeds: int, **options: Any) -> dict[str, Any]:
        label = ", ".join([method.__name__, *(f"{k}={v:g}" for k, v in options.items())])
        return {f"{self.name}/{label}/{i}": partial(method, i, **options) for i in range(seeds)}

    def run(self, jobs: dict[str, Any]) -> None:
        for key, job in jobs.items():
            self.results.ensure(key, job, wait=False)

    def tune(self, method: Method, candidates: dict[str, Sequence[float]]) -> None:
        """Choose each option in turn by the first seed's validation NLL, and run every seed."""
        best = {option: values[0] for option, values in candidates.items()}
        for option, values in candidates.items():
            trials = [best | {option: value} for value in values]
            jobs = {k: job for trial in trials for k, job in self.jobs(method, 1, **trial).items()}
            scores = [run["validation"]["nll"] for run in self.results.ensure_all(jobs).values()]
            best = trials[scores.index(min(scores))]
        self.run(self.jobs(method, SEEDS, **best))

    def stage(self, stage: str) -> None:
        lr, full, pretrained = self.setting.lr, self.setting.full, self.setting.pretrained
        if stage == "plain":
            self.run(self.jobs(self.plain, MEMBERS if full or pretrained else SEEDS, lr=lr))
            for rate in (lr, 2 * lr) if pretrained else ():
                self.run(self.jobs(self.all_rows, MEMBERS, lr=rate))
            self.run({f"{self.name}/ensemble/0": partial(self.ensemble, lr)} if full else {})
        elif stage == "main":
            self.run(self.jobs(self.ours, MEMBERS if pretrained else SEEDS, lr=lr))
        elif stage == "time":
            self.run(self.jobs(self.time, 1))
        elif full and stage == "loops":
            for name, loop in loops.LOOPS.items():
                keys = {seed: f"{self.name}/{name}/{seed}" for seed in range(SEEDS)}
                self.run({key: partial(self.looped, loop, seed) for seed, key in keys.items()})
        elif full and stage == "dropout":
            self.tune(self.plain, {"lr": [lr], "dropout": DROPOUT_RATES})
        elif full and stage == "rivals":
            self.tune(self.ivon, IVON)
            self.tune(self.swag, SWAG)
        elif full and stage == "ablation":
            for options in ABLATIONS.values():
                self.run(self.jobs(self.ours, SEEDS, lr=lr, **options))
        elif full:
            for method in (self.plain, self.ours):
                self.tune(method, {"lr": [lr * factor for factor in RATES]})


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
    benchmarks = [Benchmark(name, args.data, Results("deep")) for name in args.settings]
    for stage in args.stages:
        for benchmark in benchmarks:
            benchmark.stage(stage)


if __name__ == "__main__":
    main()
