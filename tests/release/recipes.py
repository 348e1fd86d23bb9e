"""The kinds of fit and of checkpoint that c67937b added, in its public API.

To pin them, with that release's code first on the path: python -m tests.release.recipes FOLDER.
"""

import contextlib
import sys
from functools import partial
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from torch import nn

from pyro_empatch import EnsemblePatchGuide, fit, lift, predict, retrofit, save
from pyro_empatch.deployment import one_pass

from . import cases
from .defaults import LABELS, VALUES, X, default, posterior
from .record import dump, interrupt

PRICES = 5000 + 300 * VALUES


def convolutional(**options):
    net = nn.Sequential(
        *(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 2), nn.BatchNorm1d(4), nn.ReLU()),
        *(nn.Conv1d(4, 3, 2), nn.GroupNorm(1, 3), nn.Flatten(), nn.Linear(6, 3)),
    )
    model = lift(net, "categorical", num_data=len(X))
    return model, EnsemblePatchGuide(model, **options)


def few_rows():
    model, guide = default()
    model.num_data = 100
    return model, guide


class Sampled(PyroModule):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = PyroModule[nn.Linear](4, 5), PyroModule[nn.Linear](5, 1)
        for layer in (self.hidden, self.out):
            layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand(layer.weight.shape).to_event())

    def forward(self, x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        mean = self.out(self.hidden(x).tanh())[:, 0]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)


def sampled():
    return (model := Sampled()), EnsemblePatchGuide(model)


def mean_network():
    model = default("normal")[0]
    return model, EnsemblePatchGuide.map(model)


WATCHED = {"validation": (X[:50], LABELS[:50]), "patience": 9}
# The pair, its data, and the options of fit.
RUNS = {
    "classifier": (default, (X, LABELS), WATCHED),
    "prices": (partial(default, "normal"), (X, PRICES), {}),
    "folds": (few_rows, (X[:100], LABELS[:100]), {}),
}
FITS = RUNS | {
    "both-gains": (partial(convolutional, gains="both", coupling="unit"), (X, LABELS), {}),
    "free": (partial(convolutional, gains=None), (X, LABELS), {}),
    "student-t": (partial(default, "student_t"), (X, PRICES), {}),
    "sampled": (sampled, (X, VALUES), {}),
}
BUILDERS = {name: build for name, (build, _, _) in FITS.items()} | {
    "posterior": posterior,
    "retrofit-classifier": default,
    "retrofit-regression": partial(default, "normal"),
    "one-pass": mean_network,
}


def run(name, pair, path=None, **more):
    """Six epochs, of which an interrupted run's checkpoint holds three."""
    _, data, options = FITS[name]
    return fit(*pair, data, epochs=6, checkpoint=path, progress=False, **options, **more)


def predicted(model, guide):
    """The moments of given draws, of the default ones, and any unfamiliarity."""
    prediction = predict(model, guide, 2 * X[:3])
    parts = [cases.predicted(model, guide), prediction.mean, prediction.disagreement]
    with contextlib.suppress(ValueError):
        parts.append(prediction.unfamiliarity)
    return torch.cat([part.flatten() for part in parts])


def record(folder):
    pairs, expected = {}, {}
    for name in FITS:
        torch.manual_seed(0)
        pairs[name] = BUILDERS[name]()
        path = folder / f"{name}-finished.safetensors" if name in RUNS else None
        expected[f"{name} history"] = run(name, pairs[name], path).nll
    for name in RUNS:
        torch.manual_seed(0)
        with contextlib.suppress(KeyboardInterrupt):
            path = folder / f"{name}-halfway.safetensors"
            run(name, BUILDERS[name](), path, callbacks=[interrupt])
    pairs["posterior"] = posterior()
    fit(*pairs["posterior"], (X, VALUES), progress=False)
    for name, likelihood, y in (
        ("classifier", "categorical", LABELS),
        ("regression", "normal", VALUES),
    ):
        model, guide = default(likelihood)
        fit(model, guide, (X, y), epochs=6, progress=False)
        data, held = (X[:500], y[:500]), (X[500:], y[500:])
        pairs[f"retrofit-{name}"] = retrofit(model.net, likelihood, data, held, progress=False)
    pairs["one-pass"] = one_pass(*pairs["prices"], (X[:100], PRICES[:100]))
    for name, pair in pairs.items():
        save(folder / f"{name}.safetensors", *pair)
        expected[name] = predicted(*pair).tolist()
    dump(folder / "recipes.json", expected)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
