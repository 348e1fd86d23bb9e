"""Posteriors with many modes, against quadrature and closed forms."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from scipy import special, stats

from pyro_empatch import EnsemblePatchGuide, fit, sample
from pyro_empatch.diagnostics import diagnose, log_evidence
from pyro_empatch.posterior.modes import Modes

RANDOM = np.random.default_rng(0)
TIMES = np.sort(RANDOM.uniform(0, 60, 40))
HEIGHTS = np.sin(2.2 * TIMES) + 0.5 * RANDOM.normal(size=40)
GRID = np.linspace(0, 3, 30_001)
ON_GRID = stats.norm(np.sin(GRID[:, None] * TIMES), 0.5).logpdf(HEIGHTS).sum(1)
FREQUENCY = special.softmax(ON_GRID) @ GRID


def wave():
    frequency = pyro.sample("frequency", dist.Uniform(0.0, 3.0))
    with pyro.plate("rows", 40):
        mean = (frequency * torch.tensor(TIMES).float()).sin()
        pyro.sample("obs", dist.Normal(mean, 0.5), obs=torch.tensor(HEIGHTS).float())


def squares(count):
    """A model of so many roots, with each one's chance to be positive and the log evidence."""
    seen, grid = np.linspace(3.5, 4.5, count), np.linspace(-4, 4, 8001)[:, None]
    density = stats.norm(0.5, 2).pdf(grid) * stats.norm(grid**2, 0.3).pdf(seen) / 1000

    def model():
        with pyro.plate("each", count):
            root = pyro.sample("root", dist.Normal(0.5, 2.0))
            pyro.sample("obs", dist.Normal(root * root, 0.3), obs=torch.tensor(seen).float())

    return model, density[4000:].sum(0) / density.sum(0), np.log(density.sum(0)).sum()


def clusters(count):
    """A mixture of so many clear clusters of eight rows, and its log evidence."""
    y = (4 * np.arange(count) - 2 * count)[:, None] + np.linspace(-0.4, 0.4, 8)
    cluster = stats.multivariate_normal(np.zeros(8), 64 + 0.09 * np.eye(8))

    def model():
        centres = pyro.sample("centres", dist.Normal(0.0, 8.0).expand([count]).to_event(1))
        mixed = dist.MixtureSameFamily(
            dist.Categorical(torch.ones(count)), dist.Normal(centres, 0.3)
        )
        with pyro.plate("rows", y.size):
            pyro.sample("obs", mixed, obs=torch.tensor(y).float().flatten())

    return model, cluster.logpdf(y).sum() - y.size * math.log(count) + math.lgamma(count + 1)


@pytest.mark.parametrize("seed", [3, 8])
def test_a_waves_frequency_and_evidence(seed):
    chains = sample(wave, seed=seed, progress=False)
    assert float(chains.get_samples()["frequency"].mean()) == pytest.approx(FREQUENCY, abs=0.001)
    exact = special.logsumexp(ON_GRID) - math.log(len(GRID))
    assert log_evidence(wave, chains).estimate == pytest.approx(exact, abs=0.02)


def test_the_guide_finds_the_frequency_by_fit_and_under_svi():
    fit(wave, solved := EnsemblePatchGuide.posterior(wave))
    assert float(solved.median()["frequency"]) == pytest.approx(FREQUENCY, abs=0.002)
    pyro.clear_param_store()
    SVI(wave, stepped := EnsemblePatchGuide(wave), pyro.optim.Adam({}), Trace_ELBO()).step()
    assert float(stepped.median()["frequency"]) == pytest.approx(FREQUENCY, abs=0.002)


def test_a_guide_at_a_false_mode_misleads_nothing():
    start = init_to_value(values={"frequency": torch.tensor(0.6)})
    (guide := AutoNormal(wave, init_loc_fn=start, init_scale=0.005))()
    draws = sample(wave, guide=guide, progress=False).get_samples()["frequency"]
    assert float(draws.mean()) == pytest.approx(FREQUENCY, abs=0.001)
    with pytest.warns(UserWarning, match="off for 'frequency'"):
        assert diagnose(wave, guide).verdict == "poor"


def test_a_posterior_guide_that_lacks_a_mode_is_not_believed(monkeypatch):
    model, (positive,), exact = squares(1)
    with monkeypatch.context() as patch:
        patch.setattr(
            "pyro_empatch.posterior.search._Search.modes", lambda self, _: Modes(self.fits[:1])
        )
        fit(model, guide := EnsemblePatchGuide.posterior(model))
    with pytest.warns(UserWarning, match="off for 'root'"):
        assert diagnose(model, guide).verdict == "poor"
    assert log_evidence(model, guide).estimate == pytest.approx(exact, abs=0.02)
    draws = sample(model, guide=guide, progress=False).get_samples()["root"]
    assert float((draws > 0).double().mean()) == pytest.approx(positive, abs=0.04)


def test_independent_signs_all_get_their_mass():
    model, positive, exact = squares(6)
    chains = sample(model, progress=False)
    assert chains.converged
    assert (chains.get_samples()["root"] > 0).double().mean(0) == pytest.approx(positive, abs=0.04)
    assert log_evidence(model, chains).estimate == pytest.approx(exact, abs=0.03)


@pytest.mark.slow
def test_too_many_modes_are_not_called_converged():
    model, _, exact = squares(13)
    with pytest.warns(UserWarning, match="too many modes"):
        chains = sample(model, progress=False)
    with pytest.warns(UserWarning, match="too many modes"):
        evidence = log_evidence(model, chains)
    assert not chains.converged
    assert evidence.method == "tempering"
    assert abs(evidence.estimate - exact) < 4 * evidence.se < 2


def test_every_labelling_of_a_mixture_is_sampled_named_and_counted():
    model, exact = clusters(4)
    with pytest.warns(UserWarning, match="relabellings.*4 entries of 'centres'.*OrderedTransform"):
        chains = sample(model, progress=False)
    orders = chains.get_samples()["centres"].argsort(1).unique(dim=0, return_counts=True)[1]
    assert chains.converged
    assert orders / orders.sum() == pytest.approx([1 / 24] * 24, abs=0.025)
    assert log_evidence(model, chains).estimate == pytest.approx(exact, abs=0.03)


@pytest.mark.slow
def test_too_many_labellings_are_named_and_counted():
    model, exact = clusters(7)
    with pytest.warns(UserWarning, match="not converged.*relabellings.*only one is shown"):
        chains = sample(model, progress=False)
    with pytest.warns(UserWarning, match="as if none overlapped"):
        assert log_evidence(model, chains).estimate == pytest.approx(exact, abs=0.05)


def test_labels_are_followed_through_a_simplex_and_several_sites():
    y = torch.tensor([[-3.0, 0.0], [3.0, 1.0]]).repeat(12, 1)[3:] + 0.3 * torch.randn(21, 2)

    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
        centres = pyro.sample("centres", dist.Normal(0.0, 5.0).expand([2, 2]).to_event(2))
        scales = pyro.sample("by column", dist.LogNormal(-1.0, 0.5).expand([2]).to_event(1))
        parts = dist.Normal(centres, scales).to_event(1)
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.MixtureSameFamily(dist.Categorical(shares), parts), obs=y)

    with pytest.warns(UserWarning, match="2 entries of 'shares', 'centres' fit"):
        centres = sample(model, progress=False).get_samples()["centres"]
    assert float((centres[:, 0, 0] > 0).double().mean()) == pytest.approx(0.5, abs=0.05)


def test_the_advised_order_leaves_one_mode():
    y = torch.tensor([-3.0, 3.0]).repeat(10) + 0.3 * torch.randn(20)

    def model():
        prior = dist.Normal(0.0, 5.0).expand([2]).to_event(1)
        ordered = dist.TransformedDistribution(prior, dist.transforms.OrderedTransform())
        parts = dist.Normal(pyro.sample("centres", ordered), 0.3)
        with pyro.plate("rows", len(y)):
            pyro.sample(
                "obs", dist.MixtureSameFamily(dist.Categorical(y.new_ones(2)), parts), obs=y
            )

    centres = sample(model, progress=False).get_samples()["centres"]
    assert centres.mean(0) == pytest.approx(y.view(10, 2).mean(0), abs=0.02)
