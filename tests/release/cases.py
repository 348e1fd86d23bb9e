"""One small fit for each kind of file, in the public API of the first release."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch import nn

from pyro_empatch import EnsemblePatchGuide, fit, lift, predict
from pyro_empatch.guide import gather
from pyro_empatch.network import init_to_network

X = (torch.arange(96.0) ** 2).sin().view(24, 4)
LABELS, VALUES = X[:, :3].argmax(1), X[:, 0] - 2 * X[:, 1] + 1


def lifted(likelihood="categorical", norm=nn.BatchNorm1d):
    outputs = 3 if likelihood == "categorical" else 1
    net = nn.Sequential(nn.Linear(4, 5), norm(5), nn.Tanh(), nn.Linear(5, outputs))
    return lift(net, likelihood, num_data=24)


def ours(model, **options):
    return model, EnsemblePatchGuide(model, 3, **options)


def ensemble():
    members = [ours(lifted("normal"), coupling=coupling) for coupling in ("unit", "joint")]
    return members[0][0], gather(members, weights=[0.3, 0.7])


def frozen_backbone():
    model = lifted()
    model.net[0].requires_grad_(False).weight.copy_(X[:5])
    model.net[0].bias.zero_()
    return ours(model)


def regression(x, y=None):
    shift = pyro.param("shift", torch.tensor(1.0), constraint=dist.constraints.positive)
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ w + shift, noise), obs=y)


def auto_normal():
    model = lifted()
    return model, AutoNormal(model, init_loc_fn=init_to_network, init_scale=0.1)


def in_a_handler():
    model, guide = ours(lifted(norm=nn.LayerNorm))
    return poutine.scale(model, 0.5), guide


def borrowed_likelihood():
    first = lifted("normal")
    return ours(lift(first.net, first.likelihood, num_data=24))


FILES = {
    "ensemble": (ensemble, VALUES),
    "patch": (frozen_backbone, LABELS),
    "hand-written": (lambda: ours(regression, sites="w", sigma=0.05), VALUES),
    "statistics": (lambda: ours(lifted(), coupling="joint", per_example=False), LABELS),
    "auto-normal": (auto_normal, LABELS),
    "handler": (in_a_handler, LABELS),
    "borrowed-likelihood": (borrowed_likelihood, VALUES),
}


def resumable():
    return ours(lifted(), coupling="joint")


def run(pair, path, **options):
    """Six epochs, of which the checkpoint holds three."""
    data = X, LABELS
    recipe = {"epochs": 6, "batch_size": 10, "bootstrap": True, "anchor": True, "patience": 9}
    return fit(*pair, data, validation=data, checkpoint=path, progress=False, **recipe, **options)


def predicted(model, guide):
    torch.manual_seed(5)
    prediction = predict(model, guide, X[:3], num_samples=7)
    return torch.cat(
        [part.flatten() for part in (prediction.mean, prediction.noise, prediction.disagreement)]
    )
