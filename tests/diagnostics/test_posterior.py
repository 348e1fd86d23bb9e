"""Verdicts, warnings and exports of posteriors. These run under both ArviZ 0.23 and 1.x."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoGuideList
from pyro.infer.reparam import LocScaleReparam
from scipy import stats

from pyro_empatch import EnsemblePatchGuide, predict, to_arviz
from pyro_empatch.diagnostics import diagnose, plot_marginals, resample

from ..scenarios import classifier, exact_posterior, fit, line, linear_model, posterior


def test_an_exact_fit_is_good_whatever_k_hat_says():
    data = line()
    report = diagnose(linear_model, posterior(linear_model, *data), data)
    assert report.verdict == "good" and report.relative_ess > 0.999 and report.shift < 0.005
    assert "Verdict: good" in str(report) and report.converged


@pytest.mark.slow
def test_the_verdict_names_one_bad_latent_among_many_good_ones():
    def model():
        pyro.sample("bent", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)) ** 2, 0.5))
        pyro.sample("easy", dist.Normal(0.0, 1.0).expand([40]).to_event(1))

    guide = posterior(model)
    assert guide.variance()["bent"].sqrt() < 0.8 * 1.5
    with pytest.warns(UserWarning, match="off for 'bent'.*Use sample"):
        report = diagnose(model, guide)
    assert report.verdict != "good" and "easy" not in report.doubtful


def test_resampling_uses_the_fits_own_params():
    def model(y):
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        mu = pyro.sample("mu", dist.Normal(0.0, 9.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.Normal(mu, noise), obs=y)

    y = torch.randn(64)
    first, _ = posterior(model, y), posterior(model, y / 5)
    assert resample(model, first, (y,))["mu"].std() == pytest.approx(float(y.std()) / 8, rel=0.1)


def test_resampling_corrects_a_guide_that_is_somewhat_off():
    x, y = line(20, 1)
    guide, moved = posterior(linear_model, x, y), y + 0.06 * x[:, 0]
    mean, variance = (moment.item() for moment in exact_posterior(x, moved))
    gap = (guide.mean()["w"].item() - mean) / variance**0.5
    with pytest.warns(UserWarning, match="resample=True"):
        report = diagnose(linear_model, guide, (x, moved))
    assert report.verdict == "resample" and report.shift == pytest.approx(abs(gap), rel=0.1)
    assert report.relative_ess == pytest.approx(np.exp(-(gap**2)), rel=0.05)
    exported = to_arviz(linear_model, guide, x, moved, num_samples=600, resample=True)
    for draws in (resample(linear_model, guide, (x, moved))["w"], exported.posterior["w"]):
        assert abs(float(draws.mean()) - mean) / variance**0.5 < 0.12 < abs(gap) / 2


def test_the_default_export_serves_loo_and_has_the_log_prior():
    x, y = line(20, 1)
    data, exact = to_arviz(linear_model, posterior(linear_model, x, y), x, y), 0
    for i in range(20):
        mean, covariance = exact_posterior(x, y, (torch.arange(20) != i).float())
        exact += stats.norm.logpdf(y[i], x[i] @ mean, (x[i] @ covariance @ x[i] + 0.25).sqrt())
    with warnings.catch_warnings(action="ignore"):
        loo = az.loo(data)
    assert (getattr(loo, "elpd_loo", None) or loo.elpd) == pytest.approx(exact, abs=0.15)
    np.testing.assert_allclose(
        data.log_prior["w"], stats.norm.logpdf(data.posterior["w"][..., 0]), atol=1e-5
    )


def test_a_lifted_models_log_prior():
    data = to_arviz(*classifier(), torch.randn(3, 4), num_samples=2)
    expected = stats.norm.logpdf(data.posterior["3.weight"]).sum((2, 3))
    np.testing.assert_allclose(data.log_prior["3.weight"], expected, rtol=1e-5)


def test_the_log_likelihood_sums_out_discrete_latents_and_reparam_keeps_its_sites():
    def mixture(y):
        mean = pyro.sample("mean", dist.Normal(2.0, 1.0))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.6), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(z * mean, 1.0), obs=y)

    model, y = (
        poutine.reparam(mixture, {"mean": LocScaleReparam(0.0)}),
        torch.tensor([2.5, 0.1, 3.0]),
    )
    data = to_arviz(model, posterior(model, y), y, num_samples=5)
    assert list(data.log_likelihood.data_vars) == ["y"]
    means = data.posterior["mean"].values[..., None]
    expected = np.log(0.6 * stats.norm.pdf(y, means) + 0.4 * stats.norm.pdf(y))
    np.testing.assert_allclose(data.log_likelihood["y"], expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:num_chains=2 is more")
def test_an_mcmc_keeps_its_chains_and_divergences(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1)
    data, kernel = (
        line(),
        NUTS(linear_model, step_size=0.17, adapt_step_size=False, adapt_mass_matrix=False),
    )
    run = MCMC(kernel, 20, 5, num_chains=2, disable_progbar=True)
    run.run(*data)
    exported = to_arviz(linear_model, run, *data, log_likelihood=False, prior=True)
    np.testing.assert_array_equal(
        exported.posterior["w"], run.get_samples(group_by_chain=True)["w"]
    )
    divergences = [
        np.flatnonzero(chain).tolist() for chain in exported.sample_stats["diverging"].values
    ]
    assert divergences == list(run.diagnostics()["divergences"].values()) and any(divergences)
    thinned = to_arviz(linear_model, run, *data, num_samples=11, log_likelihood=False)
    np.testing.assert_array_equal(thinned.posterior["w"], exported.posterior["w"][:, ::4])


def test_a_collapsed_plain_guide_warns_wherever_its_spread_is_read():
    (x, y), guide = line(), EnsemblePatchGuide(linear_model, sigma=1e-6)
    svi = SVI(linear_model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), Trace_ELBO())
    for _ in range(400):
        svi.step(x, y)
    guide.median(), guide.mean()
    prediction = predict(linear_model, guide, x)
    for read in (
        lambda: guide.quantiles([0.1]),
        guide.variance,
        prediction.interval,
        lambda: to_arviz(linear_model, guide, x, y, num_samples=3, log_likelihood=False),
    ):
        with pytest.warns(UserWarning, match=r"collapsed.*EnsemblePatchGuide\.posterior"):
            read()


def test_an_unconverged_bootstrap_is_found_out():
    x, y = line(200)
    guide, data = EnsemblePatchGuide(linear_model, 10, coupling="joint"), (x, 6 * y)
    fit(linear_model, guide, data, epochs=30, bootstrap=True, anchor=True)
    with pytest.warns(UserWarning, match="Every component of 'w'.*not converged"):
        assert diagnose(linear_model, guide, data).verdict == "poor"


def test_tables_for_a_notebook():
    data, guide = line(), EnsemblePatchGuide.posterior(linear_model)
    shown = (
        fit(linear_model, guide, data),
        guide,
        diagnose(linear_model, guide, data),
        classifier()[1],
    )
    for displayed, word in zip(shown, ("loss", "converged", "Verdict", "3._in_gain"), strict=True):
        assert "<table" in displayed._repr_html_() and word in displayed._repr_html_()


@pytest.mark.filterwarnings("ignore")
def test_the_marginals_labels_lie_inside_the_figure():
    name = "a_rather_long_coefficient_name"
    samples = {name: torch.randn(50, 2)}
    data = to_arviz(lambda: pyro.sample(name, dist.Normal(torch.zeros(2), 1).to_event(1)), samples)
    figure = plot_marginals({"ours": data, "reference": data})
    figure.canvas.draw()
    box = figure.get_tightbbox()
    assert box.x0 >= 0 and box.x1 <= figure.get_figwidth() and box.y0 >= 0
    plt.close(figure)


def test_a_collapsed_guide_warns_from_inside_a_list_too():
    def model(x, y):
        linear_model(x, y - pyro.sample("shift", dist.Normal(0.0, 1.0)))

    (x, y), guide = line(), AutoGuideList(model)
    guide.append(EnsemblePatchGuide(poutine.block(model, expose=["w"]), sigma=1e-6))
    guide.append(AutoDelta(poutine.block(model, expose=["shift"])))
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), Trace_ELBO())
    for _ in range(400):
        svi.step(x, y)
    with pytest.warns(UserWarning, match=r"collapsed.*EnsemblePatchGuide\.posterior"):
        to_arviz(model, guide, x, y, num_samples=3, log_likelihood=False)
