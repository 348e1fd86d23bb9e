"""The bootstrap and anchors, against closed forms and NUTS."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_empatch import EnsemblePatchGuide, lift
from pyro_empatch.training import randomise
from pyro_empatch.training.bootstrap import row_weights

from ..scenarios import choosing, exact_posterior, fit, line, linear_model, resampling_seed


def optima(guide, x, y):
    count, rows = guide.num_components, torch.arange(len(x))
    weights = row_weights(resampling_seed(guide), count, torch.arange(count)[:, None], rows)
    return torch.stack([exact_posterior(x, y, own)[0] for own in weights])


def lifted_linear(x):
    net = nn.Linear(x.shape[1], 1, bias=False)
    return lift(net, lambda f: dist.Normal(f[:, 0], 0.5), num_data=len(x))


@pytest.mark.parametrize("route", ["tensors", "loader", "hand-written", "hand-written batches"])
@pytest.mark.slow
def test_each_component_finds_the_optimum_of_its_own_rows(route):
    x, y = line(30, noise=2)
    model = linear_model if "hand" in route else lifted_linear(x)
    guide = EnsemblePatchGuide(model, 2, coupling="joint")
    data = DataLoader(TensorDataset(x, y), 16, shuffle=True) if route == "loader" else (x, y)
    size = None if route == "hand-written" else 16
    fit(model, guide, data, epochs=350, lr=0.1, batch_size=size, accumulate=2, bootstrap=True)
    (means,), expected = guide.components().values(), optima(guide, x, y)
    assert (expected[0] - expected[1]).abs().max() > 0.3
    torch.testing.assert_close(means.view(2, 3), expected, atol=0.1 if size else 0.01, rtol=0)


def subsampling_model(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("data", len(x), subsample_size=20) as rows:
        pyro.sample("obs", dist.Normal((x[rows] * w).sum(-1), 0.5), obs=y[rows])


@pytest.mark.parametrize("model", [linear_model, subsampling_model])
@pytest.mark.slow
def test_stock_svi_with_vectorised_particles(model):
    x, y = line(30, noise=2)
    guide = EnsemblePatchGuide(model, 2, coupling="joint")
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.992, "clip_norm": 1e6})
    elbo = Trace_ELBO(4, vectorize_particles=True)
    svi = SVI(randomise(model, guide, bootstrap=True), guide, optimizer, elbo)
    for _ in range(600):
        svi.step(x, y)
    torch.testing.assert_close(guide.components()["w"], optima(guide, x, y), atol=0.06, rtol=0)


def test_a_minibatch_without_row_numbers_is_refused():
    x, y = line()
    guide = EnsemblePatchGuide(model := lifted_linear(x), coupling="joint")
    with pytest.raises(ValueError, match="rows=rows"):
        Trace_ELBO().loss(randomise(model, guide, bootstrap=True), guide, x[:9], y[:9])


def test_without_data_anchored_components_are_draws_from_the_prior():
    def model():
        pyro.sample("a", dist.Normal(3.0, 2.0))
        pyro.sample("b", dist.LogNormal(1.0, 0.5))

    guide = EnsemblePatchGuide(model, 200, coupling="joint")
    elbo = Trace_ELBO(2000, vectorize_particles=True)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.5, "lrd": 0.98})
    svi = SVI(randomise(model, guide, anchor=True), guide, optimizer, elbo)
    for _ in range(200):
        svi.step()
    draws = {name: means.detach() for name, means in guide.components(constrained=True).items()}
    assert stats.kstest(draws["a"], stats.norm(3, 2).cdf).pvalue > 0.01
    assert stats.kstest(draws["b"].log(), stats.norm(1, 0.5).cdf).pvalue > 0.01


def test_an_anchor_scales_with_the_latent_that_its_prior_depends_on():
    def model():
        pyro.sample("z", dist.Normal(0.0, pyro.sample("s", dist.HalfNormal(1.0))))

    guide = EnsemblePatchGuide(model, 2, sites="z", coupling="joint", sigma=0, init_spread=0)
    anchored, losses = randomise(model, guide, anchor=True), []
    guide()
    guide.components()["z"].data.zero_()
    for scale in torch.tensor([1.0, 3.0]):
        guide.get_parameter("[s]").data.fill_(scale.log())
        drawn = choosing(guide, [0])
        losses.append(Trace_ELBO().loss(anchored, drawn) - Trace_ELBO().loss(model, drawn))
    assert losses[0] > 1e-3 and losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
def test_spread_matches_nuts_on_logistic_regression():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("obs", dist.Bernoulli(logits=x @ w).to_event(1), obs=y)

    x = torch.randn(300, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y = dist.Bernoulli(logits=x[:, 0]).sample()
    mcmc = MCMC(NUTS(model), 300, 100, disable_progbar=True)
    mcmc.run(x, y)
    lifted = lift(nn.Linear(2, 1, bias=False), "bernoulli", num_data=300)
    guide = EnsemblePatchGuide(lifted, 60, coupling="joint")
    fit(lifted, guide, (x, y), epochs=3000, lr=0.03, batch_size=300, bootstrap=True, anchor=True)
    ours, reference = guide.components()["weight"].detach()[:, 0], mcmc.get_samples()["w"]
    torch.testing.assert_close(ours.mean(0), reference.mean(0), atol=0.08, rtol=0)
    torch.testing.assert_close(ours.std(0), reference.std(0), rtol=0.25, atol=0)
    torch.testing.assert_close(ours.T.corrcoef(), reference.T.corrcoef(), atol=0.15, rtol=0)


def test_a_factor_over_the_rows_is_reweighted_like_a_site():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.factor("rows", dist.Normal(x @ w, 0.5).log_prob(y))

    (x, y), guide = line(30, noise=2), EnsemblePatchGuide(model, 2, coupling="joint")
    fit(model, guide, (x, y), epochs=350, lr=0.1, bootstrap=True)
    torch.testing.assert_close(guide.components()["w"], optima(guide, x, y), atol=0.01, rtol=0)


@pytest.mark.parametrize("said", ["aggregated count", "factor 'whole' is in no plate"])
def test_the_bootstrap_warns_where_rows_are_not_the_unit(said):
    def model(y):
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        if "factor" in said:
            pyro.factor("whole", -(logit - y).square().sum())
        with pyro.plate("data", len(y)):
            pyro.sample("obs", dist.Binomial(1 if "factor" in said else 9, logits=logit), obs=y)

    with pytest.warns(UserWarning, match=f"resampled rows.*{said}"):
        fit(
            model,
            EnsemblePatchGuide(model, coupling="joint"),
            (torch.ones(4),),
            epochs=1,
            bootstrap=True,
        )
