"""Small posteriors with a known answer: the guide beside AutoNormal, and NUTS or a closed form.

python -m benchmarks.posteriors
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoNormal, init_to_median, init_to_sample
from torch import Tensor, nn

from pyro_empatch import EnsemblePatchGuide, fit, lift, predict
from pyro_empatch.diagnostics import plot_bands
from pyro_empatch.network import init_to_network

from .results import Results

FIGURES = Path("docs/figures")
SPREAD = {"bootstrap": True, "anchor": True}
RECIPES = {
    "plain": {},
    "bootstrap": {"bootstrap": True},
    "anchor": {"anchor": True},
    "both": SPREAD,
}


def nuts(model: Any, *args: Any, draws: int = 1000, **options: Any) -> MCMC:
    mcmc = MCMC(NUTS(model, **options), draws, draws // 2, disable_progbar=True)
    mcmc.run(*args)
    return mcmc


def agreement(covariance: Tensor, reference: Tensor) -> dict[str, float]:
    def correlation(matrix: Tensor) -> Tensor:
        scale = matrix.diag().sqrt().clamp_min(1e-30)
        rows, columns = torch.triu_indices(*matrix.shape, 1)
        return (matrix / scale / scale[:, None])[rows, columns]

    ratio = (covariance.diag() / reference.diag()).sqrt()
    gap = (correlation(covariance) - correlation(reference)).abs()
    return {
        "median_ratio": ratio.quantile(0.5).item(),
        "mean_error": (ratio - 1).abs().mean().item(),
        "worst_error": (ratio - 1).abs().max().item(),
        "mean_gap": gap.mean().item(),
        "worst_gap": gap.max().item(),
    }


def linear_covariance(x: Tensor, y: Tensor, likelihood: Any, method: str, count: int) -> Tensor:
    """The fitted covariance of a generalised linear model's coefficients."""
    model = lift(nn.Linear(x.shape[1], 1, bias=False), likelihood, num_data=len(x))
    options = {"batch_size": len(x), "lr": 0.03, "progress": False}
    if method == "AutoNormal":
        normal = AutoNormal(model, init_loc_fn=init_to_network)
        fit(model, normal, (x, y), epochs=1500, **options)
        return normal.scales.weight.detach()[0].square().diag()
    guide = EnsemblePatchGuide(model, count, coupling="joint")
    fit(model, guide, (x, y), epochs=100 * count, **options, **RECIPES[method])
    return guide.components()["weight"].detach()[:, 0].T.cov(correction=0)


def conjugate(method: str, count: int, seed: int) -> dict[str, float]:
    """8 predictors whose correlation is 0.8 to the power of their distance, and known noise."""
    torch.manual_seed(seed)
    index = torch.arange(8)
    x = dist.MultivariateNormal(torch.zeros(8), 0.8 ** (index - index[:, None]).abs()).sample(
        (400,)
    )
    y = x @ torch.randn(8) + torch.randn(400)
    exact = torch.linalg.inv(x.T @ x + torch.eye(8))
    if method == "exact":
        draws = dist.MultivariateNormal(torch.zeros(8), exact).sample((count,))
        return agreement(draws.T.cov(), exact)
    return agreement(
        linear_covariance(x, y, lambda f: dist.Normal(f[:, 0], 1.0), method, count), exact
    )


def logistic() -> dict[str, list[dict[str, float]]]:
    """The Wisconsin breast cancer data as scikit-learn ships them: 569 rows, 30 features."""
    from sklearn.datasets import load_breast_cancer

    x, y = (torch.tensor(part).float() for part in load_breast_cancer(return_X_y=True))
    x = torch.cat([(x - x.mean(0)) / x.std(0), torch.ones(len(x), 1)], 1)

    def model() -> None:
        w = pyro.sample("w", dist.Normal(torch.zeros(31), 1.0).to_event(1))
        pyro.sample("obs", dist.Bernoulli(logits=x @ w).to_event(1), obs=y)

    torch.manual_seed(0)
    reference = nuts(model).get_samples()["w"].T.cov()
    return {
        method: [
            agreement(linear_covariance(x, y, "bernoulli", method, 50), reference) for _ in range(3)
        ]
        for method in ("plain", "both", "AutoNormal")
    }


def two_modes(seed: int) -> dict[str, float]:
    """y ~ N(θ², 1) with a symmetric prior: half of the posterior lies on each side of zero."""

    def model(y: Tensor) -> None:
        theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
        with pyro.plate("data", len(y)):
            pyro.sample("obs", dist.Normal(theta**2, 1.0), obs=y)

    torch.manual_seed(seed)
    y = 4 + torch.randn(20)
    ours, normal = EnsemblePatchGuide(model, 10), AutoNormal(model, init_loc_fn=init_to_median)
    for guide in (ours, normal):
        fit(model, guide, (y,), epochs=600, lr=0.1, progress=False)
    theta = ours.components()["theta"].detach()
    positive = 1 - dist.Normal(normal.locs.theta, normal.scales.theta).cdf(torch.tensor(0.0))
    return {
        "ours": (theta > 0).float().mean().item(),
        "AutoNormal": positive.item(),
        "distance_from_mode": (theta.abs() - y.mean().sqrt()).abs().max().item(),
    }


def gap() -> dict[str, dict[str, float]]:
    """A network of 20 tanh units, all of it Bayesian, on two clusters of inputs."""
    import matplotlib.pyplot as plt

    torch.manual_seed(0)
    x = torch.cat([torch.linspace(-2, -1, 25), torch.linspace(1, 2, 25)])[:, None]
    y = torch.sin(2 * x[:, 0]) + 0.1 * torch.randn(50)
    grid = torch.linspace(-4, 4, 161)[:, None]
    regions = {
        "data": (grid.abs() - 1.5).abs() <= 0.5,
        "gap": grid.abs() < 0.5,
        "beyond": grid.abs() > 3,
    }

    def build() -> Any:
        net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
        return lift(net, lambda f: dist.Normal(f[:, 0], 0.1), num_data=50, sites="all")

    model, fits = build(), {}
    options = {"epochs": 8000, "lr": 0.03, "progress": False}
    for name, recipe in (("Ours, plain", {}), ("Ours, bootstrap and anchor", SPREAD)):
        guide = EnsemblePatchGuide(
            model, 20, sites="all", coupling="joint", init_loc_fn=init_to_sample
        )
        fit(model, guide, (x, y), **options | {"epochs": 30_000}, **recipe)
        fits[name] = guide
    fits["AutoNormal"] = AutoNormal(model, init_loc_fn=init_to_network, init_scale=0.01)
    fit(model, fits["AutoNormal"], (x, y), **options)
    with pyro.validation_enabled(False):
        fits["NUTS"] = nuts(model, x, y, draws=200, max_tree_depth=8)

    figure, axes = plt.subplots(1, 4, figsize=(12, 3), sharey=True, layout="constrained")
    widths = {}
    for ax, (name, guide) in zip(axes, fits.items(), strict=True):
        prediction = predict(model, guide, grid, num_samples=200)
        plot_bands(grid, prediction, data=(x, y), ax=ax).set(title=name, ylim=(-4, 4))
        lower, upper = prediction.interval(0.9)
        widths[name] = {k: (upper - lower)[mask[:, 0]].mean().item() for k, mask in regions.items()}
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / "gap.png", dpi=80)
    return widths


def eight_schools() -> dict[str, dict[str, list[float]]]:
    """Rubin's (1981) data, in the non-centred form."""
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    scale = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model(scale: Tensor, y: Tensor) -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("school", 8):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("obs", dist.Normal(mu + tau * z, scale), obs=y)

    torch.manual_seed(0)
    draws = {"NUTS": nuts(model, scale, y, draws=2000, target_accept_prob=0.9).get_samples()}
    guides = {
        "AutoNormal": (AutoNormal(model), {}),
        "Ours, plain": (EnsemblePatchGuide(model, 50, coupling="joint"), {}),
        "Ours, bootstrap and anchor": (EnsemblePatchGuide(model, 50, coupling="joint"), SPREAD),
    }
    for name, (guide, recipe) in guides.items():
        fit(model, guide, (scale, y), epochs=6000, lr=0.05, progress=False, **recipe)
        with torch.no_grad(), pyro.plate("draws", 4000, dim=-2):
            draws[name] = {site: value.squeeze() for site, value in guide(scale, y).items()}
    summary = {}
    for name, own in draws.items():
        own = {"mu": own["mu"], "tau": own["tau"], "theta": own["mu"] + own["tau"] * own["z"][:, 0]}
        summary[name] = {site: [v.mean().item(), v.std().item()] for site, v in own.items()}
    return summary


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    jobs: dict[str, Any] = {}
    for seed in range(5):
        for method in (*RECIPES, "AutoNormal", "exact"):
            jobs[f"conjugate/{method}/50/{seed}"] = partial(conjugate, method, 50, seed)
        jobs[f"two modes/{seed}"] = partial(two_modes, seed)
    for seed in range(2):
        jobs[f"conjugate/both/300/{seed}"] = partial(conjugate, "both", 300, seed)
    jobs |= {"logistic": logistic, "gap": gap, "eight schools": eight_schools}
    Results("posteriors").ensure_all(jobs)


if __name__ == "__main__":
    main()
