"""The one-line swap: our guide and ``AutoNormal`` under stock ``SVI``, on the kinds of model in
Pyro's tutorials. The data are simulated, but for the deep exponential family's digits.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from sklearn.datasets import load_digits
from torch import nn

from pyro_empatch import EnsemblePatchGuide

GUIDES = {"Ours": EnsemblePatchGuide, "AutoNormal": AutoNormal}
STEPS, RATES, SEEDS, PARTICLES = 1000, (0.01, 0.05), 3, 400


class Task(NamedTuple):
    """A ``model``, its sites that are ``summed`` out, and the guides' ``create_plates``.

    ``arguments`` gives those of the next step.
    """

    model: Callable[..., object]
    summed: tuple[str, ...] = ()
    create_plates: Callable[[], object] | None = None
    arguments: Callable[[], tuple[object, ...]] = tuple


def deep_exponential_family() -> Task:
    pixels = torch.tensor(load_digits().data[:60]).float()

    def model() -> None:
        upper = pyro.sample("upper", dist.Gamma(0.1, 0.3).expand([5, 6]).to_event(2))
        lower = pyro.sample("lower", dist.Gamma(0.1, 0.3).expand([6, 64]).to_event(2))
        with pyro.plate("images", len(pixels)):
            top = pyro.sample("top", dist.Gamma(0.1, 0.1).expand([5]).to_event(1))
            middle = pyro.sample("middle", dist.Gamma(0.1, 0.1 / (top @ upper)).to_event(1))
            pyro.sample("obs", dist.Poisson(middle @ lower).to_event(1), obs=pixels)

    return Task(model)


def topic_model() -> Task:
    true_topics = dist.Dirichlet(torch.full((40,), 0.2)).sample((4,))
    true_shares = dist.Dirichlet(torch.full((4,), 0.5)).sample((50,))
    counts = dist.Multinomial(80, true_shares @ true_topics).sample()

    def model() -> None:
        with pyro.plate("topics", 4):
            words = pyro.sample("words", dist.Dirichlet(torch.full((40,), 0.2)))
        with pyro.plate("documents", 50):
            shares = pyro.sample("shares", dist.Dirichlet(torch.full((4,), 0.5)))
            pyro.sample("obs", dist.Multinomial(80, shares @ words), obs=counts)

    return Task(model)


def mixture() -> Task:
    y = torch.tensor([-4.0, 0.0, 5.0])[torch.randint(3, (200,))] + 0.8 * torch.randn(200)

    @config_enumerate
    def model() -> None:
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 2.0))
        with pyro.plate("clusters", 3):
            centres = pyro.sample("centres", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            cluster = pyro.sample("cluster", dist.Categorical(weights))
            pyro.sample("obs", dist.Normal(centres[cluster], scale), obs=y)

    return Task(model, summed=("cluster",))


def gaussian_process() -> Task:
    x = 5 * torch.rand(50)
    regression = gp.models.GPRegression(x, (3 * x).sin() + 0.2 * torch.randn(50), gp.kernels.RBF(1))
    regression.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    regression.kernel.variance = PyroSample(dist.LogNormal(0.0, 1.0))
    return Task(regression.model)  # Its noise is a point parameter.


def forecast() -> Task:
    days = torch.arange(140) % 7
    y = 3 + (0.1 * torch.randn(140)).cumsum(0) + torch.randn(7)[days] + 0.2 * torch.randn(140)

    def model() -> None:
        start = pyro.sample("start", dist.Normal(0.0, 10.0))
        drift_scale = pyro.sample("drift_scale", dist.LogNormal(-2.0, 1.0))
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        with pyro.plate("weekdays", 7):
            weekday = pyro.sample("weekday", dist.Normal(0.0, 2.0))
        with pyro.plate("days", len(y)):
            level = start + drift_scale * pyro.sample("drift", dist.Normal(0.0, 1.0)).cumsum(-1)
            pyro.sample("obs", dist.StudentT(5.0, level + weekday[days], noise), obs=y)

    return Task(model)


def sparse_regression() -> Task:
    x = torch.randn(100, 60)
    y = x[:, :3] @ torch.tensor([3.0, -2.0, 1.0]) + 0.5 * torch.randn(100)

    def model() -> None:
        overall = pyro.sample("overall", dist.HalfCauchy(0.1))
        noise = pyro.sample("noise", dist.HalfNormal(2.0))
        with pyro.plate("features", 60):
            local = pyro.sample("local", dist.HalfCauchy(1.0))
            slopes = pyro.sample("slopes", dist.Normal(0.0, overall * local))
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.Normal(x @ slopes, noise), obs=y)

    return Task(model)


def regression_module() -> Task:
    rugged, region = 2 * torch.rand(170), (torch.rand(170) < 0.3).float()
    x = torch.stack([region, rugged, region * rugged], 1)
    y = 9 + x @ torch.tensor([-2.0, -0.2, 0.4]) + torch.randn(170)

    class Regression(PyroModule):
        def __init__(self) -> None:
            super().__init__()
            self.line = PyroModule[nn.Linear](3, 1)
            self.line.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))
            self.line.bias = PyroSample(dist.Normal(0.0, 10.0).expand([1]).to_event(1))

        def forward(self) -> None:
            noise, means = pyro.sample("noise", dist.Uniform(0.0, 10.0)), self.line(x)[:, 0]
            with pyro.plate("rows", len(y)):
                pyro.sample("obs", dist.Normal(means, noise), obs=y)

    return Task(Regression())


def partial_pooling() -> Task:
    hits = dist.Binomial(45, dist.Beta(20.0, 55.0).sample((18,))).sample()

    def model() -> None:
        mean = pyro.sample("mean", dist.Uniform(0.0, 1.0))
        strength = pyro.sample("strength", dist.Pareto(1.0, 1.5))
        with pyro.plate("players", len(hits)):
            rate = pyro.sample("rate", dist.Beta(mean * strength, (1 - mean) * strength))
            pyro.sample("obs", dist.Binomial(45, rate), obs=hits)

    return Task(model)


def hidden_markov_model() -> Task:
    states = (torch.rand(8, 30) < 0.15).cumsum(1) % 3
    tones = torch.bernoulli(dist.Beta(0.4, 0.4).sample((3, 10))[states])

    def model() -> None:
        moves = pyro.sample("moves", dist.Dirichlet(0.9 * torch.eye(3) + 0.1).to_event(1))
        rates = pyro.sample("rates", dist.Beta(0.5, 0.5).expand([3, 10]).to_event(2))
        chain = dist.DiscreteHMM(torch.zeros(3), moves.log(), dist.Bernoulli(rates).to_event(1))
        with pyro.plate("tunes", len(tones)):
            pyro.sample("obs", chain, obs=tones)

    return Task(model)


def factor_analysis() -> Task:
    y, guess = (
        torch.randn(400, 2) @ torch.randn(2, 12) + 0.5 * torch.randn(400, 12),
        torch.randn(2, 12),
    )

    def model() -> None:
        loadings = pyro.param("loadings", 0.1 * guess)
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)) as rows:
            factors = pyro.sample("factors", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
            pyro.sample("obs", dist.Normal(factors @ loadings, noise).to_event(1), obs=y[rows])

    return Task(model, create_plates=lambda: pyro.plate("rows", len(y), subsample_size=50))


def logistic_regression() -> Task:
    x = torch.randn(2000, 10) @ (torch.eye(10) + 0.4)
    y = torch.bernoulli((x @ torch.randn(10) / 2).sigmoid())

    def model(rows: torch.Tensor) -> None:
        slopes = pyro.sample("slopes", dist.Normal(0.0, 2.0).expand([10]).to_event(1))
        with pyro.plate("rows", len(y), subsample=rows):
            pyro.sample("obs", dist.Bernoulli(logits=x[rows] @ slopes), obs=y[rows])

    return Task(model, arguments=lambda: (torch.randperm(len(y))[:100],))


TASKS = {
    "deep exponential family": deep_exponential_family,
    "topic model": topic_model,
    "mixture": mixture,
    "Gaussian process": gaussian_process,
    "forecast": forecast,
    "sparse regression": sparse_regression,
    "regression as a module": regression_module,
    "partial pooling": partial_pooling,
    "hidden Markov model": hidden_markov_model,
    "factor analysis, subsampled rows": factor_analysis,
    "logistic regression, from a loader": logistic_regression,
}


def final_elbo(name: str, kind: str, lr: float, seed: int) -> dict[str, Any]:
    """The ELBO after ``STEPS`` of Adam at a constant rate, with its error; None after a NaN."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    model, summed, create_plates, arguments = TASKS[name]()
    pyro.set_rng_seed(seed)
    seen = poutine.block(model, hide=summed) if summed else model
    guide = GUIDES[kind](seen, create_plates=create_plates)
    elbo = TraceEnum_ELBO(max_plate_nesting=1) if summed else Trace_ELBO()
    svi, start = SVI(model, guide, pyro.optim.Adam({"lr": lr}), elbo), time.process_time()
    try:
        losses = torch.tensor([svi.step(*arguments()) for _ in range(STEPS)])
        seconds = time.process_time() - start
        pyro.set_rng_seed(seed)  # Both guides are scored on the same minibatches.
        batches = [arguments() for _ in range(PARTICLES)]
        elbos = -torch.tensor([svi.evaluate_loss(*batch) for batch in batches])
    except ValueError:  # A NaN has reached a distribution.
        return {"elbo": None}
    if not (losses.isfinite().all() and elbos.isfinite().all()):
        return {"elbo": None}
    return {
        "elbo": elbos.mean().item(),
        "se": elbos.std().item() / PARTICLES**0.5,
        "seconds": seconds,
    }
