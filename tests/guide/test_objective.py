"""Stock ``Trace_ELBO`` against the formulas, by exact enumeration and closed forms."""

import itertools
import math
from collections import Counter

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, JitTrace_ELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_value
from scipy import integrate, stats
from torch import nn
from torch.nn import functional

from pyro_empatch import EnsemblePatchGuide, lift

from ..scenarios import (
    COUPLINGS,
    choosing,
    classes,
    classifier,
    exact_posterior,
    fit,
    free_classifier,
    line,
    linear_model,
)

# Which slot decides each scalar of (gain, weight), where the gain has 2 and the weight 2 × 2.
SLOTS = {
    "joint": ([0, 0], [[0, 0], [0, 0]]),
    "layer": ([0, 0], [[1, 1], [1, 1]]),
    "unit": ([0, 1], [[2, 2], [3, 3]]),
    "element": ([0, 1], [[2, 3], [4, 5]]),
}


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("weights", [[0.5, 0.5], [0.2, 0.8]])
@pytest.mark.parametrize("sigma", [0.0, 1e-8])
def test_elbo_over_every_assignment_is_loss_plus_penalty(coupling, weights, sigma, monkeypatch):
    # E[ε²] = 1 is all that the constant takes from the noise.
    monkeypatch.setattr(torch, "randn_like", lambda t: torch.randn(t.shape).sign())
    net = nn.Sequential(nn.Linear(3, 2), nn.RMSNorm(2, eps=0.1), nn.Linear(2, 2, bias=False))
    x, y, rows, scale = torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1]), 20, 0.7
    model = lift(net, "categorical", num_data=rows, prior_scale=scale)
    guide = EnsemblePatchGuide(
        model, 2, weights=weights, sigma=sigma, coupling=coupling, init_spread=1, gains=None
    )
    gains, outputs = guide.components().values()
    parameters = [gains, outputs, net[0].weight, net[0].bias]
    gain_slots, output_slots = map(torch.tensor, SLOTS[coupling])

    elbo = loss = 0
    for choice in itertools.product(range(2), repeat=int(output_slots.max()) + 1):
        chance, index = math.prod(weights[k] for k in choice), torch.tensor(choice)
        elbo += chance * Trace_ELBO().differentiable_loss(model, choosing(guide, index), x, y)
        gain = gains.gather(0, index[gain_slots][None])[0]
        output = outputs.gather(0, index[output_slots][None])[0]
        logits = functional.rms_norm(net[0](x), [2], gain, 0.1) @ output.T
        loss += chance * rows * functional.cross_entropy(logits, y)
    for k, p in enumerate(weights):
        loss += p * (gains[k].square().sum() + outputs[k].square().sum()) / (2 * scale**2)
    loss += (net[0].weight.square().sum() + net[0].bias.square().sum()) / (2 * scale**2)
    constant = math.log(scale / sigma) - 0.5 if sigma else math.log(scale * math.sqrt(2 * math.pi))

    torch.testing.assert_close(elbo, loss + 6 * constant, rtol=2e-6, atol=0)
    expected = torch.autograd.grad(loss, parameters)
    torch.testing.assert_close(
        torch.autograd.grad(elbo, parameters), expected, rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("vectorize", [False, True])
def test_constant_at_large_sigma_with_a_jacobian(elbo, vectorize):
    def model():
        pyro.sample("s", dist.LogNormal(0.0, 2.0).expand([50]).to_event(1))

    guide = EnsemblePatchGuide(model, 2, weights=[0.3, 0.7], sigma=0.5, init_spread=1)
    squares = guide.weights.float() @ guide.components()["s"].square().sum(1)
    expected = squares / 8 + 50 * (math.log(2 / 0.5) - 0.5 + 0.25 / 8)
    loss = elbo(num_particles=600, vectorize_particles=vectorize).loss(model, guide)
    assert loss == pytest.approx(expected.item(), abs=0.8)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("density", ["component", "mixture"])
def test_elbo_meets_but_never_passes_the_evidence_when_components_coincide(count, density, double):
    x, y = line(12, 1)
    mean, covariance = exact_posterior(x, y)
    evidence = stats.multivariate_normal(cov=x @ x.T + 0.25 * torch.eye(12)).logpdf(y)
    start = {"init_loc_fn": init_to_value(values={"w": mean}), "init_spread": 0, "density": density}
    exact = EnsemblePatchGuide(linear_model, count, sigma=covariance.sqrt().item(), **start)
    assert -Trace_ELBO().loss(linear_model, exact, x, y) == pytest.approx(evidence, abs=1e-8)
    narrow = EnsemblePatchGuide(linear_model, count, sigma=0.5 * exact.sigma, **start)
    bound = -Trace_ELBO(2000, vectorize_particles=True).loss(linear_model, narrow, x, y)
    assert bound == pytest.approx(evidence - (math.log(2) - 3 / 8), abs=0.04)


def test_mixture_density_matches_quadrature_in_value_and_gradient(double):
    def model():
        pyro.sample("z", dist.Normal(0.0, 1.0))

    def divergence(means):
        def integrand(z):
            q = 0.3 * stats.norm.pdf(z, means[0], 0.5) + 0.7 * stats.norm.pdf(z, means[1], 0.5)
            return q * (math.log(q) - stats.norm.logpdf(z))

        return integrate.quad(integrand, -6, 6)[0]

    guide = EnsemblePatchGuide(model, 2, weights=[0.3, 0.7], sigma=0.5, density="mixture")
    means = guide.components()["z"]
    means.data = torch.tensor([-0.4, 0.5])
    loss = Trace_ELBO(100_000, vectorize_particles=True).differentiable_loss(model, guide)
    loss.backward()
    assert loss.item() == pytest.approx(divergence([-0.4, 0.5]), abs=0.01)
    slope = (divergence([-0.399, 0.5]) - divergence([-0.401, 0.5])) / 0.002
    assert means.grad[0].item() == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_mixture_density_equals_torchs_own_mixture(coupling, double):
    def model():
        pyro.sample("a.weight", dist.Normal(torch.zeros(2, 3), 1).to_event(2))
        pyro.sample("a.bias", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("b", dist.Normal(torch.zeros(2), 1).to_event(1))

    guide = EnsemblePatchGuide(model, 3, sigma=0.4, coupling=coupling, density="mixture")
    trace = poutine.trace(guide).get_trace()
    means = torch.cat([m.flatten(1) for m in guide.components().values()], 1)
    value = torch.cat([trace.nodes[name]["value"].flatten() for name in guide.components()])
    groups = {
        "joint": [range(10)],
        "layer": [range(8), [8, 9]],
        "unit": [[0, 1, 2, 6], [3, 4, 5, 7], [8], [9]],
        "element": [[i] for i in range(10)],
    }[coupling]
    parts = [dist.Normal(means[:, list(g)], 0.4).to_event(1) for g in groups]
    expected = sum(
        dist.MixtureSameFamily(dist.Categorical(torch.ones(3)), part).log_prob(value[list(g)])
        for part, g in zip(parts, groups, strict=True)
    )
    torch.testing.assert_close(trace.log_prob_sum(), expected)


def test_one_component_follows_autodelta_step_for_step(double):
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        s = pyro.sample("s", dist.Gamma(2.0, 2.0))
        with pyro.plate("data", len(x)):
            pyro.sample("obs", dist.Normal(x @ w, s), obs=y)

    x, y = line()
    start = init_to_value(values={"w": torch.zeros(3), "s": torch.tensor(1.0)})
    guides = [AutoDelta(model, init_loc_fn=start), EnsemblePatchGuide.map(model, init_loc_fn=start)]
    guides[1](x, y)  # AutoDelta trains the caller's own tensors.
    steps = [SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()) for guide in guides]
    for _ in range(20):
        assert steps[0].step(x, y) == pytest.approx(steps[1].step(x, y), rel=1e-10)
    torch.testing.assert_close(guides[0].median(x, y), guides[1].median())


def test_one_component_is_ridge_regression():
    x, y = line()
    net = nn.Linear(3, 1, bias=False)
    model = lift(net, lambda f: dist.Normal(f[:, 0], 0.5), num_data=40, prior_scale=0.1)
    guide = EnsemblePatchGuide.map(model)
    fit(model, guide, (x, y), epochs=300, lr=0.05)
    ridge = torch.linalg.solve(x.T @ x + (0.5 / 0.1) ** 2 * torch.eye(3), x.T @ y)
    torch.testing.assert_close(guide.median()["weight"][0], ridge, atol=1e-4, rtol=0)


def test_dropout_has_dropouts_moments_and_stays_pinned():
    x, y = line()
    guide = EnsemblePatchGuide.dropout(linear_model, 0.3, sigma=0.1)
    fit(linear_model, guide, (x, y), epochs=30, lr=0.1)
    zero, learned = guide.components()["w"].detach()
    assert not zero.any() and learned.abs().max() > 0.5
    mean, variance = 0.7 * learned, 0.21 * learned.square() + 0.01
    torch.testing.assert_close(guide.mean()["w"], mean)
    torch.testing.assert_close(guide.variance()["w"], variance)
    with pyro.plate("draws", 40_000):
        draws = guide(x, y)["w"].detach()
    torch.testing.assert_close(draws.mean(0), mean, atol=0.01, rtol=0)
    torch.testing.assert_close(draws.T.cov(), variance.diag(), atol=0.01, rtol=0)


def test_layer_coupling_reaches_every_network_at_the_right_frequency():
    weights = [0.2, 0.3, 0.5]
    _, guide = free_classifier(nn.LayerNorm, num_components=3, weights=weights, sigma=0)
    with pyro.plate("draws", 20_000):
        draws = guide(None)
    drawn = {
        name: (draws[name][:, None] == means).flatten(2).all(2).int().argmax(1)
        for name, means in guide.components().items()
    }
    assert torch.equal(drawn["1.weight"], drawn["1.bias"])
    assert torch.equal(drawn["3.weight"], drawn["3.bias"])
    counts = Counter(zip(drawn["1.weight"].tolist(), drawn["3.weight"].tolist(), strict=True))
    assert len(counts) == 9
    expected = [20_000 * weights[i] * weights[j] for i, j in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 0.001


@pytest.mark.filterwarnings("ignore")
def test_jit_keeps_drawing_components():
    x, y = line()
    guide = EnsemblePatchGuide(linear_model, 3, sigma=0, init_spread=1)
    guide(x, y)
    possible = {
        round(Trace_ELBO().loss(linear_model, choosing(guide, [k]), x, y), 1) for k in range(3)
    }
    elbo = JitTrace_ELBO(ignore_jit_warnings=True)
    losses = [elbo.differentiable_loss(linear_model, guide, x, y).item() for _ in range(40)]
    assert {round(loss, 1) for loss in losses} == possible


@pytest.mark.filterwarnings("ignore")
def test_jit_trains_a_lifted_model():
    x, y = classes()
    model, guide = classifier()
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), JitTrace_ELBO(ignore_jit_warnings=True))
    start = guide.components()["3.bias"].clone()
    losses = [svi.step(x, y) for _ in range(30)]
    assert losses[-1] < losses[0] - 15 and (guide.components()["3.bias"] != start).all()
