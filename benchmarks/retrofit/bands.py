"""Each method's bands for a regression: on curves with a gap, and on UCI tables."""

import copy
import itertools
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import pyro_empatch as ep

from ..deep.images import Rows
from .regressions import BEYOND, CURVES, GAP, curve_network, curve_task, table, table_network
from .tasks import dense, run

Band = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From inputs to the ends of the central 90% interval."""
_FACTORS = torch.logspace(-2.5, 1.5, 121)


def loader(rows: Rows, size: int = 256) -> DataLoader:
    x, y = rows
    return DataLoader(TensorDataset(x, y[:, None] if y.is_floating_point() else y), size)


def laplace(net: nn.Module, rows: Rows, structure: str) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """laplace-torch on all weights, with the prior and the noise that maximise its evidence.

    It gives the mean, the noise's variance and the mean's. The maximum is found from the
    eigenvalues of its Hessian, which is quicker than its own gradient steps and as good.
    """
    from laplace import Laplace
    from laplace.curvature import GGNInterface

    fitted = Laplace(
        net, "regression", "all", structure, backend=GGNInterface if structure == "full" else None
    )
    fitted.fit(loader(rows))
    if structure == "full":
        values = torch.linalg.eigvalsh(fitted.H)
    else:
        by_layer = fitted.H.eigenvalues
        values = torch.cat([torch.outer(*e).flatten() if len(e) > 1 else e[0] for e in by_layer])
    ratios, count = torch.logspace(-4, 4, 161), len(rows[1])
    noise = (2 * fitted.loss + ratios * fitted.mean.square().sum()) / count
    best = (count * noise.log() + (values.clamp_min(0) / ratios[:, None]).log1p().sum(1)).argmin()
    fitted.sigma_noise, fitted.prior_precision = noise[best].sqrt(), ratios[best] / noise[best]

    def moments(x: Tensor) -> tuple[Tensor, ...]:
        if structure == "full":  # As its own call does, without inverting the Hessian each time.
            jacobians = torch.cat([fitted.backend.jacobians(part)[0] for part in x.split(32)])
            variance = (jacobians[:, 0] @ fitted.posterior_scale).square().sum(1)
        else:
            variance = torch.cat([fitted(part)[1].flatten() for part in x.split(32)])
        return run(net, x)[:, 0], noise[best].expand(len(x)), variance.clamp_min(0)

    return moments


def fitted(
    net: nn.Module, rows: Rows, epochs: int, **options: object
) -> tuple[nn.Module, nn.Module]:
    model = ep.lift(net, "normal", num_data=len(rows[1]))
    ep.fit(
        model, guide := ep.EnsemblePatchGuide(model), rows, epochs=epochs, progress=False, **options
    )
    return model, guide


@cache
def _fitted_curve(curve: str, activation: str, seed: int) -> tuple[nn.Module, nn.Module]:
    rows = curve_task(curve, activation, seed)[1]
    torch.manual_seed(seed)
    return fitted(curve_network(activation), rows, 400, doubt=False)


def curve_band(method: str, curve: str, activation: str, seed: int) -> tuple[Band, Rows]:
    net, rows, test = curve_task(curve, activation, seed)
    torch.manual_seed(seed)
    if method.startswith("laplace"):
        moments = laplace(net, rows, method.rpartition(" ")[2])

        def band(x: Tensor) -> tuple[Tensor, Tensor]:
            mean, noise, variance = moments(x)
            reach = 1.645 * (noise + variance).sqrt()
            return mean - reach, mean + reach

        return band, test
    if method.startswith("fit"):  # The same training serves with and without its Laplace pass.
        pair = copy.deepcopy(_fitted_curve(curve, activation, seed))
        if method == "fit":
            ep.training.measure_doubt(*pair, rows)
    else:
        options = {"sites": "output"} if method.endswith("output") else {}
        options |= {"scale": "kronecker"} if method.endswith("kronecker") else {}
        pair = ep.retrofit(net, "normal", rows, progress=False, **options)
    return lambda x: ep.predict(*pair, x).interval(0.9), test


def curve_scores(method: str, curve: str, activation: str, seed: int) -> dict[str, float]:
    band, (x, y) = curve_band(method, curve, activation, seed)
    by_method, truth = {}, CURVES[curve]
    places = {"data": y, "gap": truth(GAP[:, 0]), "beyond": truth(BEYOND[:, 0])}
    ends = torch.stack(band(torch.cat([x, GAP, BEYOND]))).split([*map(len, places.values())], 1)
    for (name, wanted), (lower, upper) in zip(places.items(), ends, strict=True):
        by_method[f"{name} width"] = float((upper - lower).mean())
        by_method[f"{name} coverage"] = float(
            ((lower <= wanted) & (wanted <= upper)).float().mean()
        )
    return by_method


def _log_likelihood(means: Tensor, variance: Tensor, y: Tensor) -> Tensor:
    """Of an even mixture of normals at ``means`` [members, rows]."""
    by_draw = Normal(means, variance.sqrt()).log_prob(y)
    return (by_draw.logsumexp(0) - math.log(len(means))).mean()


def table_scores(method: str, name: str, folder: Path, seed: int, gap: bool) -> dict[str, float]:
    """The test log-likelihood in the targets' units. Every method may use the held-out rows."""
    rows, held, test, log_unit = table(name, folder, seed, gap)
    count = 5 if method == "ensemble" else 0 if method.startswith("fit") else 1
    nets = [table_network(f"{name},{int(gap)}", rows, seed, member) for member in range(count)]
    torch.manual_seed(seed)
    if method in ("plain", "ensemble"):
        on_held, on_test = (
            torch.stack([run(net, x)[:, 0] for net in nets]) for x, _ in (held, test)
        )
        noise = max(_FACTORS, key=lambda scale: _log_likelihood(on_held, scale**2, held[1]))
        return {"method": float(_log_likelihood(on_test, noise**2, test[1])) - log_unit}
    if method.startswith("laplace"):
        moments = laplace(nets[0], rows, method.rpartition(" ")[2])

        def score(predicted: tuple[Tensor, ...], y: Tensor, noise: Tensor, size: Tensor) -> float:
            variance = noise**2 * (predicted[1] + size**2 * predicted[2])
            return float(_log_likelihood(predicted[0][None], variance, y))

        both, one = moments(torch.cat([held[0], test[0]])), torch.ones(())
        on_held, on_test = zip(
            *(moment.tensor_split([len(held[1])]) for moment in both), strict=True
        )
        pairs = itertools.product(_FACTORS, torch.logspace(math.log10(0.25), math.log10(3), 9))
        best = max(pairs, key=lambda pair: score(on_held, held[1], *pair))
        tuned, as_it_is = (score(on_test, test[1], *p) - log_unit for p in (best, (one, one)))
        return {"method": tuned, "no holdout": as_it_is}
    if method.startswith("fit"):
        epochs = 1000 // math.ceil(len(rows[1]) / 128)
        pair = fitted(dense(rows[0].shape[1], 50, 50, 1), rows, epochs, holdout=held, doubt=False)
        before = -ep.evaluate(*pair, test)["nll"] - log_unit
        ep.training.measure_doubt(*pair, rows, held)
        return {"method": -ep.evaluate(*pair, test)["nll"] - log_unit, "no doubt": before}
    both = (
        ep.retrofit(nets[0], "normal", rows, holdout, progress=False) for holdout in (held, None)
    )
    scores = (-ep.evaluate(*pair, test)["nll"] - log_unit for pair in both)
    return dict(zip(("method", "no holdout"), scores, strict=True))
