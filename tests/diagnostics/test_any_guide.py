"""``diagnose``, ``compare``, ``log_evidence`` and ``sample`` on guides that are not ours."""

import math

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, autoguide, config_enumerate
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, sample
from pyro_empatch.diagnostics import compare, diagnose, log_evidence, plot_errors, resample

from ..scenarios import exact_posterior, line, linear_model, posterior

pytestmark = pytest.mark.filterwarnings("ignore:The draws are off")


def correlated():
    x, _ = line()
    x = x + 1.5 * x[:, :1]
    return x, x.sum(1) + 0.5 * torch.randn(40)


def trained(model, guide, *args, steps=1, elbo=None):
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.02 ** (1 / steps)})
    svi = SVI(model, guide, optimizer, elbo or Trace_ELBO(8, vectorize_particles=False))
    for _ in range(steps):
        svi.step(*args)
    return guide


def mean_field(x, y, offset=0.0, widen=1.0):
    """The best ``AutoNormal``, with its first mean so many deviations off."""
    mean, covariance = exact_posterior(x, y)
    (guide := autoguide.AutoNormal(linear_model))(x, y)
    guide.locs.w = mean + offset * covariance[0, 0].sqrt() * torch.tensor([1.0, 0, 0])
    guide.scales.w = widen * covariance.inverse().diag().rsqrt()
    return guide


def exact_evidence(x, y):
    return dist.MultivariateNormal(0 * y, x @ x.T + 0.25 * torch.eye(len(y))).log_prob(y).item()


def test_each_parameters_centre_and_width_are_those_of_the_closed_form():
    x, y = correlated()
    covariance = exact_posterior(x, y)[1]
    with pytest.warns(UserWarning, match="off for 'w'"):
        report = diagnose(linear_model, mean_field(x, y, offset=0.8), (x, y))
    table, widths = report.parameters, (covariance.inverse().diag() * covariance.diag()).rsqrt()
    assert table.index.tolist() == ["w[0]", "w[1]", "w[2]"] and report.verdict == "poor"
    assert table["centre"].tolist() == pytest.approx([0.8, 0, 0], abs=0.08)
    assert table["width"].tolist() == pytest.approx(widths.tolist(), rel=0.07)
    assert report.sites.loc["w", "width"] == table["width"].min() and "w[2]" in str(report)
    figure = plot_errors({"_mean $field": report}, most=2)
    centres, shown = figure.axes[0], table["shift"].nlargest(2).index
    assert [label.get_text() for label in centres.get_yticklabels()] == shown.tolist()
    assert centres.collections[0].get_offsets()[:, 0].tolist() == table["centre"][shown].tolist()
    assert centres.get_legend().get_texts()[0].get_text() == "_mean $field"
    plt.close(figure)


def positive(y):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("groups", 2):
        share = pyro.sample("share", dist.Dirichlet(torch.full((3,), 30.0)))
        pyro.sample("seen", dist.Categorical(share), obs=torch.tensor([0, 1]))
    with pyro.plate("rows", len(y)):
        pyro.sample("obs", dist.Poisson(rate), obs=y)


def listed(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, expose=["rate"])))
    guide.append(autoguide.AutoDiagonalNormal(poutine.block(model, expose=["share"])))
    return guide


KINDS = [autoguide.AutoNormal, autoguide.AutoMultivariateNormal, autoguide.AutoNormalMessenger]
KINDS += [autoguide.AutoLowRankMultivariateNormal, autoguide.AutoStructured, listed]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_close_guide_of_constrained_latents_has_even_weights(kind):
    y = torch.full((24,), 4.0)
    guide = trained(positive, kind(positive), y, steps=120)
    report = diagnose(positive, guide, (y,), num_samples=2000)
    assert report.relative_ess > 0.7 and report.shift < 0.25 and report.num_scalars == 7
    row = report.parameters.loc["rate"]
    assert row["posterior_mean"] == pytest.approx(98 / 25, abs=0.03)
    assert row["posterior_sd"] == pytest.approx(98**0.5 / 25, rel=0.08)


def test_guides_are_ranked_by_their_distance_from_one_run_of_chains():
    x, y = data = correlated()
    (point := autoguide.AutoDelta(linear_model))(x, y)
    point.w = exact_posterior(x, y)[0]
    guides = {"point": point, "mean field": mean_field(x, y), "ours": posterior(linear_model, x, y)}
    table = compare(guides, data, by="shift")
    assert table.index.tolist() == ["ours", "mean field", "point"]
    assert table["verdict"].tolist() == ["good", "poor", "poor"]
    assert table.loc["point", "width"] < 1e-6 and math.isnan(table.loc["point", "pareto_k"])
    assert table.loc["point", "shift"] == pytest.approx((2 / math.pi) ** 0.5, abs=0.05)


def test_the_evidence_and_the_chains_are_exact_from_a_poor_guide():
    x, y = data = correlated()
    guide, (mean, covariance) = mean_field(x, y, offset=3.0), exact_posterior(x, y)
    before = {name: value.clone() for name, value in pyro.get_param_store().items()}
    evidence = log_evidence(linear_model, guide, data)
    assert evidence.estimate == pytest.approx(exact_evidence(x, y), abs=0.02)
    draws = sample(linear_model, data, guide=guide, ess=900, progress=False).get_samples()["w"]
    assert ((draws.mean(0) - mean).abs() < 0.15 * covariance.diag().sqrt()).all()
    assert_close(draws.var(0), covariance.diag(), rtol=0.15, atol=0)
    assert_close(dict(pyro.get_param_store().items()), before)


def test_resampling_mends_a_guide_that_is_too_wide():
    x, y = line()
    draws = resample(linear_model, mean_field(x, y, widen=1.6), (x, y))["w"]
    assert_close(draws.var(0), exact_posterior(x, y)[1].diag(), rtol=0.12, atol=0)


def test_a_models_param_stays_where_the_users_loop_left_it():
    def model(x, y):
        linear_model(x, y - pyro.param("shift", torch.tensor(0.7)))

    x, y = line()
    (guide := autoguide.AutoNormal(model))(x, y)
    estimate = log_evidence(model, guide, (x, y)).estimate
    assert estimate == pytest.approx(exact_evidence(x, y - 0.7), abs=0.02)
    assert pyro.param("shift").item() == pytest.approx(0.7)


def test_a_blocked_guide_is_judged_with_the_discrete_latents_summed_out():
    @config_enumerate
    def mixture(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample(
                "obs", dist.Normal(20 * pyro.sample("kind", dist.Bernoulli(share)), 1), obs=y
            )

    y, guide = (
        20.0 * (torch.arange(100) < 30),
        autoguide.AutoNormal(poutine.block(mixture, hide=["kind"])),
    )
    trained(mixture, guide, y, steps=100, elbo=TraceEnum_ELBO(max_plate_nesting=1))
    row = diagnose(mixture, guide, (y,)).parameters.loc["share"]
    assert row["posterior_mean"] == pytest.approx(31 / 102, abs=0.005)


def test_other_data_and_a_fixed_sigmas_report_are_refused():
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    (guide := autoguide.AutoNormal(model))(torch.ones(4))
    with pytest.raises(ValueError, match="data that the guide was fitted to"):
        diagnose(model, guide, (torch.ones(6),))
    with pytest.warns(UserWarning, match="Every component"):
        report = diagnose(linear_model, EnsemblePatchGuide(linear_model, sigma=1.0), line())
    with pytest.raises(ValueError, match="reports on posteriors"):
        plot_errors(report)
