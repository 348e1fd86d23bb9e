"""Supports, precisions and structures that need more than a fixed density, against closed forms."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats
from torch.distributions.transforms import AffineTransform
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, fit, sample
from pyro_empatch.diagnostics import log_evidence

QUICK = {"ess": 800, "progress": False}


def test_a_support_may_depend_on_another_latent():
    def nested():
        pyro.sample("inner", dist.Uniform(0.0, pyro.sample("outer", dist.Gamma(2.0, 1.0))))

    draws = sample(nested, **QUICK).get_samples()
    assert draws.keys() == {"inner", "outer"} and (draws["inner"] < draws["outer"]).all()
    # A uniform share of a Gamma(2, 1) is a standard exponential.
    assert stats.kstest(draws["inner"], "expon").statistic < 0.06


def test_a_moved_beta_keeps_to_its_interval_and_has_its_evidence():
    def moved():
        x = pyro.sample(
            "x", dist.TransformedDistribution(dist.Beta(2.0, 3.0), AffineTransform(10.0, 5.0))
        )
        pyro.sample("obs", dist.Binomial(6, (x - 10) / 5), obs=torch.tensor(5.0))

    chains = sample(moved, **QUICK)
    assert stats.kstest(chains.get_samples()["x"], "beta", (7, 4, 10, 5)).statistic < 0.06
    exact = stats.betabinom.logpmf(5, 6, 2, 3)
    assert log_evidence(moved, chains)[0] == pytest.approx(exact, abs=0.03)


def test_counts_in_the_millions_have_their_posterior_and_evidence():
    def votes():
        share = pyro.sample("share", dist.Uniform(0.0, 1.0))
        pyro.sample("obs", dist.Binomial(10**7, share), obs=torch.tensor(3e6))

    chains = sample(votes, **QUICK)
    exact = stats.beta(3e6 + 1, 7e6 + 1)
    assert chains.converged and stats.kstest(chains.get_samples()["share"], exact.cdf)[0] < 0.06
    assert log_evidence(votes, chains)[0] == pytest.approx(-math.log(1e7 + 1), abs=0.03)
    assert torch.get_default_dtype() == torch.float32


def test_code_that_fills_a_tensor_runs_once_for_many_points():
    calls = []

    def walk():
        calls.append(None)
        steps, path = (
            pyro.sample("steps", dist.Normal(torch.zeros(3), 1).to_event()),
            torch.zeros(4),
        )
        for time in range(3):
            path[time + 1] = path[time] + steps[time]
        pyro.sample("obs", dist.Normal(path[-1], 1.0), obs=torch.tensor(4.0))

    chains = sample(walk, **QUICK)
    assert_close(chains.get_samples()["steps"].mean(0), torch.ones(3), atol=0.12, rtol=0)
    assert len(calls) < chains.num_chains * chains.num_samples


def test_a_latent_of_one_branch_is_refused_by_name():
    def branching():
        if pyro.sample("side", dist.Normal(0.0, 1.0)) > 0:
            pyro.sample("extra", dist.Normal(0.0, 1.0))

    with pytest.raises(ValueError, match=r"\['extra'\] in some runs"):
        sample(branching, **QUICK)


def test_an_improper_prior_has_a_posterior_and_no_evidence():
    def flat():
        loc = pyro.sample("loc", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("obs", dist.Normal(loc, 1.0), obs=torch.tensor(2.0))

    chains = sample(flat, **QUICK)
    assert stats.kstest(chains.get_samples()["loc"], "norm", (2,)).statistic < 0.06
    with pytest.raises(ValueError, match="'loc' is improper"):
        log_evidence(flat, chains)


def test_chains_stay_where_a_cholesky_factor_exists():
    def correlated():
        rho = pyro.sample("rho", dist.Normal(0.8, 0.3))
        factor = torch.linalg.cholesky(torch.eye(2) + rho * (1 - torch.eye(2)))
        pyro.factor("slight", 0.01 * factor[1, 0])

    with pytest.warns(UserWarning, match="not converged"):  # No few draws do, beside such a wall.
        chains = sample(correlated, max_draws=100, progress=False)
    assert chains.get_samples()["rho"].abs().max() < 1


def test_the_evidences_error_covers_the_truth_under_heavy_tails():
    def heavy():
        pyro.sample("x", dist.StudentT(2.5))

    fit(heavy, guide := EnsemblePatchGuide.posterior(heavy), progress=False)
    for _ in range(5):
        value, error = log_evidence(heavy, guide)[:2]
        assert abs(value) < 4 * error < 0.1


def test_lp_is_the_unconstrained_density_and_diagnostics_are_by_chain():
    def groups():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("groups", 4):
            effect = pyro.sample("effect", dist.Normal(0.0, scale))
            pyro.sample("obs", dist.Normal(effect, 1.0), obs=torch.tensor([0.3, -1.0, 0.8, 0.1]))

    chains = sample(groups, **QUICK)
    for chain in range(4):
        draw = {k: v[chain, -1] for k, v in chains.get_samples(group_by_chain=True).items()}
        exact = poutine.trace(poutine.condition(groups, draw)).get_trace().log_prob_sum()
        lp = chains.sample_stats["lp"][chain, -1]
        assert float(lp) == pytest.approx(float(exact + draw["scale"].log()), abs=1e-3)
    rates = chains.diagnostics()["acceptance rate"]
    assert list(rates) == sorted(rates) and 0.5 < min(rates.values()) <= max(rates.values()) <= 1


def test_a_parameter_that_was_fitted_to_other_data_is_named():
    def shifted(y):
        offset = pyro.param("offset", torch.tensor(0.0))
        loc = pyro.sample("loc", dist.Normal(0.0, 0.1))
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.Normal(offset + loc, 1.0), obs=y)

    y = torch.randn(30)
    fit(shifted, guide := EnsemblePatchGuide.posterior(shifted), (y,), progress=False)
    sample(shifted, (y,), guide=guide, **QUICK)
    with pytest.warns(UserWarning, match="pyro.param"):
        sample(shifted, (y + 5,), guide=guide, **QUICK)
