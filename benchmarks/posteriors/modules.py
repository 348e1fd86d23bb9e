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

TASKS = {
    "digits": datasets.load_digits,
    "breast cancer": datasets.load_breast_cancer,
    "diabetes": datasets.load_diabetes,
}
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
        output = self.layers[1](self.layers[0](x).relu())
        if output.shape[1] > 1:
            likelihood = dist.Categorical(logits=output)
        else:
            likelihood = dist.Normal(output[:, 0], pyro.sample("noise", dist.HalfNormal(1.0)))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", likelihood, obs=y)


def scores(task: str, kind: str, seed: int) -> dict[str, dict[str, float]]:
    """The test scores after 500 steps on 250 rows, with and without 60 held-out ones."""
    pyro.set_rng_seed(seed)
    inputs, labels = TASKS[task](return_X_y=True)
    x = torch.tensor((inputs - inputs.mean(0)) / np.maximum(inputs.std(0), 1e-3)).float()
    x, y, order = x.clamp(-4, 4), torch.tensor(labels), torch.randperm(len(labels))
    outputs = 1 if y.is_floating_point() else int(y.max()) + 1
    y = ((y - y.mean()) / y.std()).float() if outputs == 1 else y
    train, held, test = ((x[rows], y[rows]) for rows in order.tensor_split([250, 310]))
    results = {}
    for name, holdout in (("calibrated", held), ("not calibrated", None)):
        pyro.clear_param_store()
        guide = GUIDES[kind](model := Network(x.shape[1], 32, outputs))
        fit(model, guide, train, epochs=500, lr=0.02, holdout=holdout, progress=False)
        results[name] = evaluate(model, guide, test)
    return results
