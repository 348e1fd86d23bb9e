"""How the defaults were chosen: one change at a time, on validation images only.

python -m benchmarks.images.defaults
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO

from pyro_empatch import EnsemblePatchGuide, fit
from pyro_empatch.prediction import calibrate

from ..results import Results
from .data import Images, batches, load_splits, loader
from .methods import lifted, predictor
from .problem import Problem
from .scoring import corrupted, metrics, run, score_validation

LR = 1e-2
# Data set, network, training rows, validation rows, epochs, batch size, seeds.
PROBLEMS = {
    "Fashion-MNIST, ResNet": ("fashion-mnist", "small", 5000, 4000, 15, 128, 2),
    "Fashion-MNIST, MLP": ("fashion-mnist", "mlp", 10_000, 4000, 15, 128, 2),
    "Digits, ResNet": ("digits", "small", 300, 1200, 20, 32, 2),
    "Digits, MLP": ("digits", "mlp", 300, 1200, 30, 32, 2),
}
DRAWS = 10
PER_STEP = {"per_example": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "K=1": {"num_components": 1},
    "init_spread=0.25": {"init_spread": 0.25},
    "init_spread=0.65": {"init_spread": 0.65},
    "shifts spread too": {"spread_shifts": True},
    "patch_lr=0.1·lr": {"ratio": 0.1},
    "patch_lr=lr": {"ratio": 1.0},
    "joint": {"coupling": "joint"},
    "layer, per step": PER_STEP,
    "joint, per step": PER_STEP | {"coupling": "joint"},
    "unit": {"coupling": "unit"},
    "element": {"coupling": "element"},
    "with dropout 0.1": {"dropout": 0.1},
    "stock SVI, constant 0.003": {"svi": True},
    "stock SVI, constant 0.003, K=1": {"svi": True, "num_components": 1},
    "K=3": {"num_components": 3},
    "K=10": {"num_components": 10},
    "joint, per step, idle components held": PER_STEP | {"coupling": "joint", "hold_idle": True},
}


def hold_idle(guide: EnsemblePatchGuide) -> Callable[..., torch.optim.Optimizer]:
    """Adam, with the steps that momentum gives to components that were not drawn undone."""

    def make(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        optimizer, kept = torch.optim.Adam(groups, LR, fused=True), []

        def before(*_: Any) -> None:
            idle = [(m, ~m.grad.flatten(1).any(1)) for m in guide.components().values()]
            kept[:] = [(m.detach(), rows, m.detach()[rows]) for m, rows in idle]

        def after(*_: Any) -> None:
            for means, rows, values in kept:
                means[rows] = values

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)
        return optimizer

    return make


@torch.no_grad()
def spread_the_shifts(guide: EnsemblePatchGuide) -> None:
    """Start each shift as widely spread as its gain, at Gaussian offsets."""
    means = guide.components()
    for name, shifts in means.items():
        gains = means.get(name.removesuffix("bias") + "weight")
        if gains is not None and gains is not shifts and gains.shape == shifts.shape:
            offsets = torch.randn_like(shifts) * gains.std(0)
            shifts += offsets - offsets.mean(0)


def drop_own_statistics(guide: EnsemblePatchGuide) -> None:
    state = guide.state_dict()
    guide.load_state_dict({k: v for k, v in state.items() if not k.startswith("statistics.")})


def train(
    problem: Problem,
    *,
    ratio: float | None = None,
    dropout: float = 0.0,
    svi: bool = False,
    spread_shifts: bool = False,
    **options: Any,
) -> tuple[Any, EnsemblePatchGuide]:
    held = options.pop("hold_idle", False)
    model = lifted(problem, problem.build(dropout, dropout))
    guide = EnsemblePatchGuide(model, **options)
    if spread_shifts:
        spread_the_shifts(guide)
    data = problem.train_loader()
    if svi:
        stock = SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), Trace_ELBO())
        for _ in range(problem.epochs):
            for x, y in data:
                stock.step(x, y)
        return model, guide
    recipe: dict[str, Any] = {"epochs": problem.epochs, "progress": False}
    recipe["patch_lr"] = None if ratio is None else ratio * LR
    if held:
        recipe |= {"optimizer": hold_idle(guide), "scheduler": "cosine"}
        # The rate that fit gives the patch with its own optimiser.
        recipe["patch_lr"] = min(LR, max(0.3 * LR, 3.5 / (problem.epochs * len(data))))
    fit(model, guide, data, **recipe)
    return model, guide


def re_estimate(problem: Problem, model: Any, guide: EnsemblePatchGuide) -> None:
    """Replace the shared running statistics by their plain average over one more epoch."""
    for layer in model.net.modules():
        if hasattr(layer, "reset_running_stats"):
            layer.reset_running_stats()
            layer.momentum = None
    fit(model, guide, problem.train_loader(), epochs=1, lr=0, progress=False)
    drop_own_statistics(guide)


def validate(problem: Problem, model: Any, guide: EnsemblePatchGuide) -> dict[str, float]:
    method, held = predictor(model, guide, num_samples=DRAWS), problem.splits.validation
    shifted = metrics(*run(method, corrupted(Images(held.x[:2000], held.y[:2000]))))
    return score_validation(method, problem.splits) | {"corrupted_nll": shifted["nll"]}


def measure(problem: Problem, name: str, seed: int) -> dict[str, dict[str, float]]:
    """The variant's scores, and those of any changes to it that need no further training."""
    torch.manual_seed(seed)
    model, guide = train(problem, **VARIANTS[name])
    splits, held = problem.splits, problem.splits.validation

    def scores(num_samples: int = DRAWS, **options: Any) -> dict[str, float]:
        return score_validation(predictor(model, guide, num_samples=num_samples, **options), splits)

    full = partial(validate, problem, model, guide)
    found = {"": full()}
    if name == "default":
        for count in (5, 10, 30, 100):
            found[f"{count} draws"] = scores(num_samples=count)
            found[f"{count} independent draws"] = scores(num_samples=count, balanced=False)
        # Each half of the validation set is scored with the temperature fitted on the other.
        halves = [Images(held.x[i::2], held.y[i::2]) for i in range(2)]
        parts = []
        for i in range(2):
            calibrate(model, guide, loader(halves[i], 250), num_samples=DRAWS)
            parts.append(run(predictor(model, guide, num_samples=DRAWS), batches(halves[1 - i])))
        found["temperature"] = metrics(*map(torch.cat, zip(*parts, strict=True)))
    if name == "joint, per step":
        drop_own_statistics(guide)
        found["shared statistics"] = full()
    if name in ("default", "layer, per step", "joint, per step"):
        re_estimate(problem, model, guide)
        found["re-estimated"] = full()
    return found


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    jobs = {}
    for title, (data, network, rows, held, epochs, size, seeds) in reversed(PROBLEMS.items()):
        splits = load_splits(data, None, num_train=rows, num_validation=held, augment=False)
        problem = Problem(title, splits, network, epochs, size)
        for name in VARIANTS:
            for seed in range(seeds):
                jobs[f"{title}/{name}/{seed}"] = partial(measure, problem, name, seed)
    Results("defaults").ensure_all(jobs)


if __name__ == "__main__":
    main()
