"""The fixed σ is for networks, and every other model gets the posterior guide."""

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import init_to_median, init_to_value
from pyro.nn import PyroModule, PyroSample
from torch import nn

from pyro_empatch import EnsemblePatchGuide, lift, load, save

from ..scenarios import exact_posterior, line, linear_model


def normal(*shape):
    return PyroSample(dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def sampled(inputs, outputs, name="weight"):
    layer = PyroModule[nn.Linear](inputs, outputs, bias=name == "bias")
    setattr(layer, name, normal(*getattr(layer, name).shape))
    return layer


class Model(PyroModule):
    def __init__(self, mean, **parts):
        super().__init__()
        self.mean = mean
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None):
        means = self.mean(self, x).flatten()
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(means, 0.5), obs=y)


def chain(model, x):
    return model.last(model.first(x).tanh())


MODELS = {
    "one layer": (True, lambda: Model(lambda m, x: m.layer(x), layer=sampled(3, 1))),
    "a vector": (True, lambda: Model(lambda m, x: x @ m.w, w=normal(3))),
    "two layers side by side": (
        True,
        lambda: Model(lambda m, x: m.a(x) + m.b(x * x), a=sampled(3, 1), b=sampled(3, 1)),
    ),
    "the output layer": (True, lambda: Model(chain, first=nn.Linear(3, 4), last=sampled(4, 1))),
    "two layers": (False, lambda: Model(chain, first=sampled(3, 4), last=sampled(4, 1))),
    "the hidden layer": (False, lambda: Model(chain, first=sampled(3, 4), last=nn.Linear(4, 1))),
    "a hidden bias": (
        False,
        lambda: Model(chain, first=sampled(3, 4, "bias"), last=nn.Linear(4, 1)),
    ),
    "two matrices": (
        False,
        lambda: Model(lambda m, x: (x @ m.u.T).relu() @ m.v, u=normal(4, 3), v=normal(4)),
    ),
    "a lifted layer": (False, lambda: lift(nn.Linear(3, 1), "normal", num_data=40)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{}, {"init_loc_fn": init_to_median, "init_scale": 0.01}])
def test_the_model_decides_and_auto_normals_options_do_not(name, options):
    is_posterior, build = MODELS[name]
    guide = EnsemblePatchGuide(build(), **options)
    guide.median(*line())
    assert ("posterior" in guide.summary()) == is_posterior


def test_a_regression_as_a_module_gets_its_exact_posterior(tmp_path):
    (x, y), build = line(), MODELS["one layer"][1]
    guide = EnsemblePatchGuide(model := build())
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(30):
        svi.step(x, y)
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", fresh := build(), loaded := EnsemblePatchGuide(fresh))
    mean, covariance = exact_posterior(x, y)
    for fitted in (guide, loaded):
        torch.testing.assert_close(fitted.mean()["layer.weight"][0], mean, atol=0.01, rtol=0)
        variance = fitted.variance()["layer.weight"][0]
        torch.testing.assert_close(variance, covariance.diag(), atol=0, rtol=0.1)


def test_a_gaussian_processs_length_scale_matches_quadrature():
    x = torch.linspace(0, 5, 20)
    process = gp.models.GPRegression(x, x.sin() + 0.2 * torch.randn(20), gp.kernels.RBF(1))
    process.noise = PyroSample(dist.LogNormal(-3.2, 0.01))
    process.kernel.variance = PyroSample(dist.LogNormal(0.0, 0.01))
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    guide = EnsemblePatchGuide(process.model)
    svi = SVI(process.model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(50):
        svi.step()
    logs = torch.linspace(-2, 2, 400)
    kernels = (-((x[:, None] - x) ** 2) / 2 / logs.exp()[:, None, None] ** 2).exp()
    marginal = dist.MultivariateNormal(torch.zeros(20), kernels + 0.0408 * torch.eye(20))
    masses = (marginal.log_prob(process.y) - logs**2 / 2).softmax(0)
    mean = masses @ logs.exp()
    deviation = (masses @ (logs.exp() - mean) ** 2).sqrt().item()
    assert guide.mean()["kernel.lengthscale"] == pytest.approx(mean.item(), abs=0.2 * deviation)
    assert guide.variance()["kernel.lengthscale"].sqrt() == pytest.approx(deviation, rel=0.2)


def test_init_scale_is_the_width_of_a_start_that_cannot_be_improved():
    def model(x, y):
        linear_model(x, y - pyro.sample("shift", dist.Normal(0.0, 1.0)))

    start = init_to_value(values={"shift": torch.tensor(2.0)})
    seen = pyro.poutine.block(model, expose=["shift"])
    (guide := EnsemblePatchGuide(seen, init_loc_fn=start, init_scale=0.003))(*line())
    with pytest.warns(UserWarning, match="not converged"):
        assert guide.variance()["shift"].sqrt() == pytest.approx(0.003, rel=0.01)
    assert guide.mean()["shift"] == pytest.approx(2, abs=1e-4)
    with pytest.raises(ValueError, match="init_scale must be positive"):
        EnsemblePatchGuide(model, init_scale=0)
