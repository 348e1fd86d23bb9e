"""A small network, all of it Bayesian, beside NUTS."""

import copy
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoNormal, init_to_sample
from torch import nn

from pyro_empatch import EnsemblePatchGuide, fit, lift, predict
from pyro_empatch.diagnostics import plot_bands
from pyro_empatch.network import init_to_network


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

    net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))

    def build() -> Any:
        return lift(
            copy.deepcopy(net), lambda f: dist.Normal(f[:, 0], 0.1), num_data=50, sites="all"
        )

    fits = {}
    options = {"epochs": 8000, "lr": 0.03, "holdout": None, "progress": False}
    for name, recipe in (
        ("Ours, plain", {}),
        ("Ours, bootstrap and anchor", {"bootstrap": True, "anchor": True}),
    ):
        model = build()
        guide = EnsemblePatchGuide(
            model, 20, sites="all", coupling="joint", init_loc_fn=init_to_sample
        )
        fit(model, guide, (x, y), **options | {"epochs": 30_000}, doubt=False, **recipe)
        fits[name] = guide
    model = build()
    fits["AutoNormal"] = AutoNormal(model, init_loc_fn=init_to_network, init_scale=0.01)
    fit(model, fits["AutoNormal"], (x, y), **options)
    with pyro.validation_enabled(False):
        fits["NUTS"] = MCMC(NUTS(model, max_tree_depth=8), 200, 100, disable_progbar=True)
        fits["NUTS"].run(x, y)

    figure, axes = plt.subplots(1, 4, figsize=(12, 3), sharey=True, layout="constrained")
    widths = {}
    for ax, (name, guide) in zip(axes, fits.items(), strict=True):
        prediction = predict(model, guide, grid, num_samples=200)
        plot_bands(grid, prediction, data=(x, y), ax=ax).set(title=name, ylim=(-4, 4))
        lower, upper = prediction.interval(0.9)
        widths[name] = {k: (upper - lower)[mask[:, 0]].mean().item() for k, mask in regions.items()}
    figure.savefig("docs/figures/gap.png", dpi=80)
    return widths
