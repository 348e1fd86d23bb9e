"""Small problems that the tests share."""

import copy
import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import nn

import pyro_empatch
from pyro_empatch import EnsemblePatchGuide, lift, predict

ROOT = Path(__file__).parent.parent
COUPLINGS = ["joint", "layer", "unit", "element"]
fit = functools.partial(pyro_empatch.fit, progress=False)
retrofit = functools.partial(pyro_empatch.retrofit, progress=False)
plain_fit = functools.partial(fit, holdout=None, average=False, doubt=False)
"""The steps alone, with no trial runs and nothing chosen at the end."""


def classes(rows=40, features=4, count=3):
    x = torch.randn(rows, features)
    return x, x[:, :count].argmax(1)


def line(rows=40, features=3, noise=0.5):
    x = torch.randn(rows, features)
    return x, x @ torch.linspace(-1, 1, features) + noise * torch.randn(rows)


def prices(rows=40):
    """A line in large units, with noise of 2,000."""
    x, y = line(rows)
    return x, 30_000 + 4000 * y


def two_clusters(rows):
    """A curve with noise of 0.1, at inputs between 1 and 2 away from zero."""
    x = (1 + torch.rand(rows)) * (torch.arange(rows) % 2 * 2 - 1)
    return x[:, None], (2 * x).sin() + 0.3 * x + 0.1 * torch.randn(rows)


def trained(net, x, y, steps, likelihood="categorical"):
    """The network after so many steps of plain torch."""
    loss = {"categorical": nn.CrossEntropyLoss(), "bernoulli": nn.BCEWithLogitsLoss()}
    optimizer = torch.optim.Adam(net.parameters(), 0.02, weight_decay=1e-4, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * min(1, 3 - 3 * step / steps)
        loss.get(likelihood, nn.MSELoss())(net(x).squeeze(1), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.eval()


def small_net(norm=nn.BatchNorm1d, features=4, outputs=3):
    return nn.Sequential(nn.Linear(features, 6), norm(6), nn.Tanh(), nn.Linear(6, outputs))


def shifts_apart(guide):
    """Shifts start equal, which would hide a wrong choice among them."""
    means = guide.components()
    for site, shifts in means.items():
        gains = means.get(site.removesuffix("bias") + "weight")
        alike = gains is not None and gains.shape == shifts.shape and (shifts == shifts[0]).all()
        if alike and isinstance(shifts, nn.Parameter):
            shifts.data += (gains - gains.mean(0)).detach().flip(-1)
    return guide


def classifier(norm=nn.BatchNorm1d, rows=40, **options):
    model = lift(small_net(norm), "categorical", num_data=rows)
    return model, shifts_apart(EnsemblePatchGuide(model, **options))


def free_classifier(norm=nn.BatchNorm1d, rows=40, **options):
    """Its components have their own norms and output layer, and no gains."""
    return classifier(norm, rows, **{"gains": None, "init_spread": 0.3, **options})


def regressor(likelihood="normal", rows=40, **options):
    net = small_net(nn.LayerNorm, 3, 1 + (likelihood == "heteroscedastic"))
    model = lift(net, likelihood, num_data=rows)
    return model, shifts_apart(EnsemblePatchGuide(model, **options))


def linear_model(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("data", len(x)):
        return pyro.sample("obs", dist.Normal((x * w).sum(-1), 0.5), obs=y)


def exact_posterior(x, y, weights=1.0, centre=0.0):
    """Mean and covariance of ``linear_model``'s w, with weights on the rows."""
    covariance = torch.linalg.inv((x.T * weights) @ x / 0.25 + torch.eye(x.shape[1]))
    return covariance @ ((x.T * weights) @ y / 0.25 + centre), covariance


def posterior(model, *data):
    fit(model, guide := EnsemblePatchGuide.posterior(model), data)
    return guide


def choosing(guide, index):
    """The guide, made to draw the given component in each slot."""
    uniform = (guide.weights.cumsum(0) - guide.weights / 2).float()[torch.as_tensor(index)]
    return poutine.replay(guide, trace=_trace_with(guide.component_site, uniform))


def _trace_with(name, value):
    trace = poutine.Trace()
    trace.add_node(
        name, type="sample", is_observed=False, value=value, infer={"is_auxiliary": True}
    )
    return trace


def network_with(net, values):
    twin = copy.deepcopy(net)
    twin.load_state_dict(values, strict=False)
    return twin.eval()


def component(guide, k):
    return {name: means[k] for name, means in guide.components().items()}


def resampling_seed(guide):
    return int(guide.state_dict()["resampling"][0])


def state_of(model, guide):
    """What training changes. The Laplace approximation and fingerprints follow from that."""
    model_state = model.state_dict() if isinstance(model, nn.Module) else {}
    state = {**model_state, **guide.state_dict()}
    derived = ("laplace", "fingerprint")
    return copy.deepcopy({k: v for k, v in state.items() if not k.startswith(derived)})


def seeded_mean(model, guide, x):
    torch.manual_seed(5)
    return predict(model, guide, x, num_samples=7).mean


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def python(*arguments, cwd=ROOT, check=True):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(module, *arguments):
    """Run a module in two processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    python("-m", "torch.distributed.run", *launch, "-m", module, *arguments)
