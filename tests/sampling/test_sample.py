"""Chains, and the evidence, against closed forms and ArviZ."""

import math

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift, predict, sample, to_arviz
from pyro_empatch.diagnostics import compare, log_evidence
from pyro_empatch.sampling import running
from pyro_empatch.sampling.convergence import convergence
from pyro_empatch.sampling.kernel import Kernel

from ..scenarios import classes, exact_posterior, line, linear_model, posterior, small_net

QUICK = {"ess": 400, "progress": False}


def test_draws_are_exact_and_go_wherever_an_mcmc_does(tmp_path):
    x, y = line()
    chains, (mean, covariance) = sample(linear_model, (x, y), **QUICK), exact_posterior(x, y)
    white = (chains.get_samples()["w"] - mean) @ torch.linalg.cholesky(covariance.inverse())
    assert chains.converged and white.mean(0).abs().max() < 0.15
    assert_close(white.T.cov(), torch.eye(3), atol=0.2, rtol=0)
    assert_close(predict(linear_model, chains, x).mean, x @ mean, atol=0.05, rtol=0)
    assert Predictive(linear_model, chains.get_samples(5))(x)["obs"].shape == (5, 40)
    assert compare({"chains": chains, "guide": chains.guide}, (x, y))["elpd_diff"].min() > -1
    exported = to_arviz(linear_model, chains, x, y)
    assert exported.sample_stats["diverging"].shape == (16, chains.num_samples)
    assert az.rhat(exported)["w"].max() <= 1.05 and az.ess(exported)["w"].min() > 400
    exported.to_netcdf(str(tmp_path / "draws.nc"))


def test_r_hat_and_effective_sizes_are_arvizs():
    draws = torch.randn(4, 400, 3, dtype=torch.float64)
    for step in range(1, 400):
        draws[:, step] += torch.tensor([0.0, 0.5, 0.9]) * draws[:, step - 1]
    draws[0, :, 1] *= 2
    report = convergence(draws)
    for column, chains in enumerate(draws.numpy().transpose(2, 0, 1)):
        assert float(report.r_hat[column]) == pytest.approx(float(az.rhat(chains)))
        assert float(report.bulk[column]) == pytest.approx(float(az.ess(chains)))
    # An autoregression with the coefficient φ has (1 − φ) / (1 + φ) effective draws for each.
    assert report.bulk[[0, 2]].tolist() == pytest.approx([1600, 1600 / 19], rel=0.35)


def test_chains_that_never_move_have_not_converged():
    assert convergence(torch.zeros(4, 500, 1)).shortfall(10) > 1


def bent():
    pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)) ** 2, 0.5))


@pytest.mark.slow
def test_chains_mend_a_guide_that_is_off_and_bridge_to_its_evidence():
    guide = posterior(bent)
    b = sample(bent, guide=guide, progress=False).get_samples()["b"]
    assert guide.variance()["b"].sqrt() < 1.2 and b.std() == pytest.approx(1.5, rel=0.12)
    evidence = log_evidence(bent, guide)
    assert evidence.method == "bridge" and abs(evidence.estimate) < 4 * evidence.se < 0.15


def test_the_evidence_of_conjugate_models():
    x, y = line()
    exact = dist.MultivariateNormal(0 * y, x @ x.T + 0.25 * torch.eye(40)).log_prob(y)
    assert log_evidence(linear_model, posterior(linear_model, x, y), (x, y))[0] == pytest.approx(
        float(exact), abs=0.01
    )

    def coin():
        pyro.sample(
            "obs", dist.Binomial(9, pyro.sample("p", dist.Beta(1.0, 1.0))), obs=torch.tensor(2.0)
        )

    evidence = log_evidence(coin, posterior(coin))
    assert abs(evidence.estimate + math.log(10)) < 4 * evidence.se < 0.1


def two_modes():
    parts = dist.Normal(torch.tensor([-5.0, 5.0]), torch.tensor([0.2, 0.6]))
    pyro.sample("z", dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.9, 0.1])), parts))


@pytest.mark.slow
def test_modes_keep_their_masses_or_it_says_that_it_cannot_tell(monkeypatch):
    chains = sample(two_modes, progress=False)
    assert (chains.get_samples()["z"] > 0).float().mean() == pytest.approx(0.1, abs=0.025)
    monkeypatch.setattr(
        "pyro_empatch.sampling.kernel.IndependenceProposal.__call__",
        lambda _, at: (at, at.y[:, 0] > 99),
    )
    with pytest.warns(UserWarning, match="not converged.*masses are unknown"):
        assert not sample(two_modes, guide=chains.guide, max_draws=1000, **QUICK).converged


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["branch", "enumerated", "masked", "network"])
def test_it_takes_what_the_guide_takes(kind):
    y = torch.tensor([1.0, 3.0, torch.nan])

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3 if kind == "masked" else 2):
            if kind == "enumerated":
                mu = mu + 0 * pyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            scale = 1.0 if kind != "branch" or mu.item() < 99 else 2.0
            fn = dist.Normal(mu, scale).mask(~y.isnan() if kind == "masked" else True)
            pyro.sample("obs", fn, obs=y if kind == "masked" else y[:2])

    if kind == "network":
        data, lifted = classes(), lift(small_net(), "categorical", num_data=40, sites="3.bias")
        draws, guide = (
            sample(lifted, data, **QUICK).get_samples()["3.bias"],
            posterior(lifted, *data),
        )
        return assert_close(draws.mean(0), guide.mean()["3.bias"], atol=0.15, rtol=0)
    draws = sample(model, ess=200, progress=False).get_samples()["mu"]
    np.testing.assert_allclose([draws.mean(), draws.std()], [4 / 3, 3**-0.5], atol=0.12)


def test_an_interrupt_keeps_the_draws_and_a_seed_repeats_them(monkeypatch):
    transition, warm_up, data, left = Kernel.__call__, running.warm_up, line(), [math.inf]

    def then_six_more(*args):
        left[0] = math.inf
        tuned = warm_up(*args)
        left[0] = 6
        return tuned

    def impatient(*args):
        if not left[0]:
            raise KeyboardInterrupt
        left[0] -= 1
        return transition(*args)

    monkeypatch.setattr(running, "warm_up", then_six_more)
    monkeypatch.setattr(Kernel, "__call__", impatient)
    with pytest.warns(UserWarning, match="not converged"):
        first, second = (sample(linear_model, data, seed=1, progress=False) for _ in range(2))
    assert first.num_samples == 6 and not first.converged
    assert_close(first.get_samples(), second.get_samples())


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="guide="):
        sample(bent, EnsemblePatchGuide(bent))
    with pytest.raises(ValueError, match="no draws of the latent"):
        sample(bent, guide=lambda: pyro.sample("other", dist.Normal(0.0, 1.0)))
    with pytest.raises(ValueError, match="ess must be"):
        sample(bent, ess=10**9)
