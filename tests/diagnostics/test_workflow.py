"""From a prior predictive to a reopened file, under either major version of ArviZ."""

import math

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from pyro_empatch import predict, sample, to_arviz
from pyro_empatch.diagnostics import log_evidence, loo

from ..scenarios import classes, classifier, exact_posterior, line, linear_model

IS_ARVIZ_1 = not az.__version__.startswith("0.")


def exact_draws(x, y, count=2000):
    mean, covariance = exact_posterior(x, y)
    return {"w": dist.MultivariateNormal(mean, covariance).sample((count,))}


def with_curve(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("data", len(x)):
        curve = pyro.deterministic("curve", x @ w, event_dim=0)
        pyro.sample("obs", dist.Normal(curve, 0.5), obs=y)


@pytest.mark.parametrize("has_targets", [False, True])
def test_a_prior_predictive_needs_no_fit(has_targets):
    x, y = line(5)
    data = to_arviz(with_curve, None, *(x, y)[: 1 + has_targets], prior=True, num_samples=4000)
    assert "posterior" not in data and ("observed_data" in data) == has_targets
    assert set(data.prior.data_vars) == {"w", "curve"}
    simulated = data.prior_predictive["obs"].values[0]
    np.testing.assert_allclose(np.cov(simulated.T), x @ x.T + 0.25 * torch.eye(5), atol=0.45)
    with pytest.raises(TypeError, match="prior=True"):
        to_arviz(with_curve, None, x)
    with pytest.raises(TypeError, match="guide is None"):
        predict(with_curve, None, x)


def test_a_lifted_networks_prior_predictive_needs_none_either():
    data = to_arviz(classifier()[0], None, *classes(), prior=True, num_samples=50)
    assert data.prior_predictive["obs"].shape == (1, 50, 40)
    assert data.prior["3.weight"].values.std() == pytest.approx(1, abs=0.1)


PRIORS = {
    "normal": (dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "half-Cauchy": (dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
    "gamma": (dist.Gamma(2.0, 4.0), stats.gamma(2, 0, 0.25)),
    "beta": (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "t": (dist.StudentT(3.0), stats.t(3)),
    "uniform": (dist.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
    "exponential": (dist.Exponential(2.0), stats.expon(0, 0.5)),
    "laplace": (dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
}


def test_draws_run_together_and_each_has_random_numbers_of_its_own():
    def model():
        calls.append(1)
        for name, (prior, _) in PRIORS.items():
            pyro.sample(name, prior)
        pyro.sample("count", dist.NegativeBinomial(3.0, probs=0.5))
        pyro.sample("class", dist.Categorical(torch.tensor([0.2, 0.8])))
        pyro.sample("obs", dist.Bernoulli(0.3))

    calls = []
    data = to_arviz(model, None, prior=True, num_samples=3000)
    assert len(calls) < 12
    for name, (_, exact) in PRIORS.items():
        assert stats.kstest(data.prior[name].values[0], exact.cdf).pvalue > 1e-3, name
    means = [
        data.prior["count"].mean(),
        data.prior["class"].mean(),
        data.prior_predictive["obs"].mean(),
    ]
    assert [float(mean) for mean in means] == pytest.approx([3, 0.8, 0.3], rel=0.08)


def test_a_model_that_vmap_refuses_gives_the_same_groups():
    def stubborn(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("obs", dist.Normal(x @ torch.tensor(w.tolist()), 0.5), obs=y)

    x, y = line()
    draws = exact_draws(x, y, 200)
    for model in (linear_model, stubborn):
        data = to_arviz(model, draws, x, y)
        expected = dist.Normal(draws["w"] @ x.T, 0.5)
        assert_close(torch.tensor(data.log_likelihood["obs"].values[0]), expected.log_prob(y))
        errors = torch.tensor(data.posterior_predictive["obs"].values[0]) - expected.mean
        assert errors.std(0).mean() == pytest.approx(0.5, rel=0.05)


def test_a_deterministic_site_is_predicted_at_new_inputs():
    (x, y), new = line(), torch.randn(4, 3)
    draws, (mean, covariance) = exact_draws(x, y), exact_posterior(x, y)
    exact = dist.Normal(new @ mean, (new @ covariance @ new.T).diag().sqrt())
    curve = predict(with_curve, draws, new, site="curve", num_samples=2000)
    assert not curve.noise.any()
    assert_close(curve.disagreement, exact.variance, rtol=0.1, atol=0)
    assert (
        (curve.interval(0.9)[1] - exact.icdf(torch.tensor(0.95))) / exact.stddev
    ).abs().max() < 0.15
    data = to_arviz(with_curve, draws, x, y, predictions=new)
    assert_close(torch.tensor(data.predictions["curve"].values[0]), draws["w"] @ new.T)
    with pytest.raises(ValueError, match="no site 'curves'"):
        predict(with_curve, draws, new, site="curves")


def firms(firm, y=None):
    noise = pyro.param("noise", torch.tensor(3.0), constraint=dist.constraints.positive)
    with pyro.plate("firms", int(firm.max()) + 1):
        level = pyro.sample("firm/level", dist.Normal(1.0, 2.0))
    with pyro.plate("rows", len(firm)):
        pyro.sample("obs", dist.Normal(pyro.deterministic("mean", level[firm], 0), noise), obs=y)


def test_a_file_of_chains_stands_for_them(tmp_path):
    firm, asked = torch.arange(3).repeat(10), torch.tensor([1, 4])
    data = firm, firm + 0.3 * torch.randn(30)
    chains = sample(firms, data, ess=300, progress=False)
    before, evidence = predict(firms, chains, asked), log_evidence(firms, chains, data).estimate
    (exported := to_arviz(firms, chains, *data)).to_netcdf(path := tmp_path / "firms.nc")
    pyro.clear_param_store()
    for source in (path, str(path), az.from_netcdf(path), exported.posterior):
        after = predict(firms, source, asked)
        assert_close((after.mean, after.uncertainty), (before.mean, before.uncertainty))
    assert log_evidence(firms, path, data).estimate == pytest.approx(evidence, abs=0.02)
    again = to_arviz(firms, path, *data)
    for group, name in (("log_likelihood", "obs"), ("sample_stats", "lp"), ("posterior", "mean")):
        np.testing.assert_allclose(again[group][name], exported[group][name], rtol=1e-5)
    with pytest.raises(ValueError, match=r"lacks the latents \['firm.level'\]"):
        predict(firms, to_arviz(firms, chains, *data, sites="mean"), asked)


def test_reopened_draws_know_which_latents_belong_to_their_rows():
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(x + pyro.sample("z", dist.Normal(0.0, 1.0)), 0.1), obs=y)

    x = torch.randn(4)
    exported = to_arviz(model, sample(model, (x, x + 3), ess=50, progress=False), x, x + 3)
    assert_close(predict(model, exported, x).mean, x + 3, atol=0.15, rtol=0)
    assert_close(predict(model, exported, x + 1).mean, x + 1, atol=0.3, rtol=0)


@pytest.mark.filterwarnings("ignore:az.loo")
def test_arviz_finds_the_sensitivity_to_the_prior():
    def model(scale):
        def forward(y):
            mean = pyro.sample("mean", dist.Normal(0.0, scale))
            with pyro.plate("rows", len(y)):
                pyro.sample("obs", dist.Normal(pyro.deterministic("twice", 2 * mean), 1.0), obs=y)

        return forward

    y, sensitivities = torch.full((10,), 3.0), []
    for scale in (0.15, 30.0):
        variance = 1 / (40 + scale**-2)
        draws = {"mean": 60 * variance + variance**0.5 * torch.randn(2000)}
        data = to_arviz(model(scale), draws, y)
        psense = az.psense(data, group="prior") if IS_ARVIZ_1 else az.psens(data, component="prior")
        sensitivities.append(float(psense["mean"]))
    assert sensitivities[0] > 0.2 and sensitivities[1] < 0.01


def location_and_scale(y):
    variance = pyro.sample("variance", dist.InverseGamma(2.0, 1.0))
    mean = pyro.sample("mean", dist.Normal(0.0, (25 * variance).sqrt()))
    with pyro.plate("rows", len(y)):
        pyro.sample("obs", dist.Normal(mean, variance.sqrt()), obs=y)


def exact_loo(y):
    """Each row's Student t density under the conjugate posterior of the others."""
    values = []
    for row in range(len(y)):
        rest = np.delete(y.double().numpy(), row)
        weight, shape = len(rest) + 1 / 25, 2 + len(rest) / 2
        rate = 1 + (rest @ rest - rest.sum() ** 2 / weight) / 2
        scale = math.sqrt(rate / shape * (1 + 1 / weight))
        values.append(stats.t(2 * shape, rest.sum() / weight, scale).logpdf(float(y[row])))
    return np.array(values)


@pytest.mark.parametrize("outlier", [9.0, pytest.param(200.0, marks=pytest.mark.slow)])
def test_loo_refits_an_outlier_to_its_exact_value(outlier):
    y = torch.cat([torch.randn(19), torch.tensor([outlier])])
    chains, exact = sample(location_and_scale, (y,), progress=False), exact_loo(y)
    with pytest.warns(UserWarning, match="Pareto"):
        plain = az.loo(to_arviz(location_and_scale, chains, y), pointwise=True)
    result = loo(location_and_scale, chains, (y,), progress=False)
    pointwise, total = ("elpd_i", "elpd") if IS_ARVIZ_1 else ("loo_i", "elpd_loo")
    assert type(result) is type(plain) and not result.warning and result.pareto_k[-1] == 0
    assert abs(getattr(plain, pointwise)[-1] - exact[-1]) > 1
    np.testing.assert_allclose(getattr(result, pointwise), exact, atol=0.12)
    assert getattr(result, total) == pytest.approx(exact.sum(), abs=0.3)
    assert result.se == pytest.approx(math.sqrt(20 * exact.var()), rel=0.02)
    ranking = az.compare({"plain": plain, "refitted": result})
    assert ranking.index[0] == "plain"  # Smoothing flatters an outlier.
    with pytest.raises(ValueError, match="max_refits is 0"):
        loo(location_and_scale, chains, (y,), max_refits=0)


@pytest.mark.slow
def test_loo_refits_the_right_row_beside_masked_ones_from_a_guide():
    y = torch.cat([torch.randn(10), torch.tensor([9.0]), torch.randn(9)])
    seen = torch.arange(20) > 2

    def model(y):
        variance = pyro.sample("variance", dist.InverseGamma(2.0, 1.0))
        mean = pyro.sample("mean", dist.Normal(0.0, (25 * variance).sqrt()))
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.Normal(mean, variance.sqrt()).mask(seen), obs=y)

    (guide := pyro.infer.autoguide.AutoNormal(model))(y)
    result = loo(model, guide, (y,), progress=False)
    values = result.elpd_i if IS_ARVIZ_1 else result.loo_i
    np.testing.assert_allclose(values, exact_loo(y[seen]), atol=0.12)
