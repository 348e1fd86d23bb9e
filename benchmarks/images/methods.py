"""The methods. Each trains on a problem and returns a function from images to log probabilities."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pyro.infer.autoguide import AutoNormal
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional

from pyro_empatch import EnsemblePatchGuide, fit, lift, load, predict, save
from pyro_empatch.network import init_to_network

from ..results import SCRATCH, lock
from .data import batches
from .problem import Problem
from .scoring import LogProbs, metrics, run

NUM_DRAWS = 30
"""For MC dropout and AutoNormal. Ours draws each of its five components once."""


@dataclass
class Fitted:
    log_probs: LogProbs
    parameters: int
    train_seconds: float


def _count(*modules: nn.Module) -> int:
    return sum(p.numel() for module in modules for p in module.parameters())


def _cached(
    problem: Problem, key: str, train: Callable[[], None], keep: Any, restore: Any
) -> float:
    """Train once, however many methods build on the result. Returns the processor time taken."""
    path = SCRATCH / "networks" / problem.name / key.replace(" ", "")
    path.parent.mkdir(parents=True, exist_ok=True)
    timing = path.with_name(f"{path.name}.seconds")
    with lock(str(path)):
        if timing.exists():
            restore(path)
        else:
            start = time.process_time()
            train()
            seconds = time.process_time() - start
            keep(path)
            timing.write_text(str(seconds))
    return float(timing.read_text())


def plain_network(
    problem: Problem, seed: int, lr: float, **rates: float
) -> tuple[nn.Module, float]:
    """Plain torch, with the optimiser, schedule and prior that ``fit`` uses."""
    torch.manual_seed(seed)
    net = problem.build(**rates)

    def train() -> None:
        data = problem.train_loader()
        optimizer = torch.optim.Adam(net.parameters(), lr, weight_decay=problem.decay, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, problem.epochs * len(data))
        for _ in range(problem.epochs):
            for x, y in data:
                optimizer.zero_grad()
                functional.cross_entropy(net(x.to(problem.device)), y.to(problem.device)).backward()
                optimizer.step()
                schedule.step()

    seconds = _cached(
        problem,
        f"plain,{seed},{lr},{list(rates.values())}",
        train,
        lambda path: torch.save(net.state_dict(), path),
        lambda path: net.load_state_dict(torch.load(path, problem.device)),
    )
    return net.eval(), seconds


def _averaged(nets: list[nn.Module], device: str, temperature: float = 1.0) -> LogProbs:
    def log_probs(x: Tensor) -> Tensor:
        each = torch.stack([(net(x.to(device)) / temperature).log_softmax(1) for net in nets])
        return each.logsumexp(0) - math.log(len(nets))

    return log_probs


def point_estimate(problem: Problem, seed: int, lr: float) -> Fitted:
    net, seconds = plain_network(problem, seed, lr)
    return Fitted(_averaged([net], problem.device), _count(net), seconds)


def temperature_scaling(problem: Problem, seed: int, lr: float) -> Fitted:
    net, seconds = plain_network(problem, seed, lr)
    logits, y = run(_averaged([net], problem.device), batches(problem.splits.validation))
    best = minimize_scalar(
        lambda t: float(functional.cross_entropy(logits / t, y)), bounds=(0.1, 10)
    )
    return Fitted(_averaged([net], problem.device, best.x), _count(net) + 1, seconds)


def deep_ensemble(problem: Problem, seed: int, lr: float) -> Fitted:
    nets, seconds = zip(
        *(plain_network(problem, seed + 100 * i, lr) for i in range(5)), strict=True
    )
    return Fitted(_averaged(list(nets), problem.device), _count(*nets), sum(seconds))


def mc_dropout(problem: Problem, seed: int, lr: float, block: float, head: float) -> Fitted:
    net, seconds = plain_network(problem, seed, lr, dropout=block, head_dropout=head)
    for module in net.modules():
        module.training = isinstance(module, nn.Dropout | nn.Dropout2d)
    return Fitted(_averaged([net] * NUM_DRAWS, problem.device), _count(net), seconds)


def last_layer_laplace(problem: Problem, seed: int, lr: float) -> Fitted:
    """Kronecker-factored, with the probit link and the prior precision that validates best."""
    from laplace import Laplace

    net, seconds = plain_network(problem, seed, lr)
    start = time.process_time()
    laplace = Laplace(
        net, "classification", subset_of_weights="last_layer", hessian_structure="kron"
    )
    with torch.enable_grad():
        laplace.fit(problem.train_loader())

    def log_probs(x: Tensor) -> Tensor:
        return laplace(x.to(problem.device), link_approx="probit").double().log().float()

    def validation_nll(precision: float) -> float:
        laplace.prior_precision = precision
        return metrics(*run(log_probs, batches(problem.splits.validation)))["nll"]

    laplace.prior_precision = min((10 ** (i / 2) for i in range(-2, 8)), key=validation_nll)
    head = [module for module in net.modules() if isinstance(module, nn.Linear)][-1]
    factors = head.in_features**2 + 2 * head.out_features**2
    return Fitted(log_probs, _count(net) + factors, seconds + time.process_time() - start)


def lifted(problem: Problem, net: nn.Module, sites: str = "patch") -> Any:
    rows = len(problem.splits.train)
    return lift(net, "categorical", num_data=rows, sites=sites, prior_scale=problem.prior_scale)


def predictor(model: Any, guide: Any, **options: Any) -> LogProbs:
    def log_probs(x: Tensor) -> Tensor:
        return predict(model, guide, x, **options).mean.clamp_min(1e-38).log()

    return log_probs


def fit_cached(problem: Problem, key: str, model: Any, guide: Any, **options: Any) -> Fitted:
    options = {"epochs": problem.epochs, "progress": False, **options}
    seconds = _cached(
        problem,
        key,
        lambda: fit(model, guide, problem.train_loader(), **options),  # type: ignore[arg-type]
        lambda path: save(path, model, guide),
        lambda path: load(path, model, guide),
    )
    draws = getattr(guide, "num_components", NUM_DRAWS)
    replaced = sum(model.net.get_parameter(name).numel() for name in model.site_names)
    return Fitted(
        predictor(model, guide, num_samples=draws), _count(model, guide) - replaced, seconds
    )


def auto_normal(problem: Problem, seed: int, lr: float, sites: str, scale: float) -> Fitted:
    torch.manual_seed(seed)
    model = lifted(problem, problem.build(), sites)
    guide = AutoNormal(model, init_loc_fn=init_to_network, init_scale=scale)
    return fit_cached(problem, f"normal,{seed},{lr},{sites},{scale}", model, guide, lr=lr)


def ensemble_patch(problem: Problem, seed: int, lr: float) -> Fitted:
    """The default, less the temperature that it fits, since most baselines here have none."""
    torch.manual_seed(seed)
    model = lifted(problem, problem.build())
    fitted = fit_cached(problem, f"patch,{seed},{lr}", model, EnsemblePatchGuide(model), lr=lr)
    model.likelihood.temperature.fill_(1)
    return fitted
