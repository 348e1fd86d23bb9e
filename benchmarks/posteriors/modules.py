"""Guides for a network whose every weight its user has made a ``PyroSample``."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from sklearn import datasets
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, fit

TASKS = {"digits": datasets.load_digits, "breast cancer": datasets.load_breast_cancer}
GUIDES = {
    "joint": partial(EnsemblePatchGuide, coupling="joint"),
    "layer": partial(EnsemblePatchGuide, coupling="layer"),
    "AutoNormal": partial(AutoNormal, init_scale=0.01),
}


class Network(PyroModule):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.layers = PyroModule[nn.ModuleList](map(PyroModule[nn.Linear], sizes, sizes[1:]))
        for layer in self.layers:
            shape = layer.out_features, layer.in_features
            layer.weight = PyroSample(
                dist.Normal(0.0, 3 / shape[1] ** 0.5).expand(shape).to_event(2)
            )
            layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand(shape[:1]).to_event(1))

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> None:
        logits = self.layers[1](self.layers[0](x).relu())
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Categorical(logits=logits), obs=y)


def scores(task: str, kind: str, seed: int) -> dict[str, float]:
    """The NLL on validation and on test rows, after 500 steps on 300 rows."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    inputs, labels = TASKS[task](return_X_y=True)
    x, y = (
        torch.tensor((inputs - inputs.mean(0)) / np.maximum(inputs.std(0), 1e-3)).float(),
        torch.tensor(labels),
    )
    x, order = x.clamp(-4, 4), torch.randperm(len(y))
    train, *others = ((x[rows], y[rows]) for rows in (order[:300], *order[300:].chunk(2)))
    guide = GUIDES[kind](model := Network(x.shape[1], 32, int(y.max()) + 1))
    fit(model, guide, train, epochs=500, lr=0.02, progress=False)
    return {
        name: evaluate(model, guide, data)["nll"]
        for name, data in zip(("validation", "test"), others, strict=True)
    }
