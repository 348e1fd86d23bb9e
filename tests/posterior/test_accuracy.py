"""``EnsemblePatchGuide.posterior`` against closed forms, quadrature and exact enumeration."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.infer.reparam import LocScaleReparam
from scipy import stats
from torch import nn

from pyro_empatch import EnsemblePatchGuide, fit, lift, predict

from ..scenarios import exact_posterior, line, linear_model, posterior

pytestmark = pytest.mark.slow

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def assert_moments(guide, name, mean, variance, tolerance=0.02):
    mean, deviation = torch.as_tensor(mean).flatten(), torch.as_tensor(variance).flatten().sqrt()
    assert ((guide.mean()[name].flatten() - mean).abs() / deviation).max() < tolerance
    assert (guide.variance()[name].flatten().sqrt() / deviation - 1).abs().max() < tolerance


def assert_quantiles(guide, name, truth, tolerance=0.06):
    quantiles = guide.quantiles(LEVELS)[name].flatten().numpy()
    assert abs(quantiles - truth.ppf(LEVELS)).mean() / truth.std() < tolerance


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_a_conjugate_posterior_is_exact_and_its_elbo_is_the_evidence(elbo):
    x, y = line()
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    guide = EnsemblePatchGuide.posterior(linear_model)
    history = fit(linear_model, guide, (x.numpy(), y.numpy()))
    mean, covariance = exact_posterior(x, y)
    with pyro.plate("draws", 40_000, dim=-2):
        torch.testing.assert_close(guide(x, y)["w"][:, 0].T.cov(), covariance, rtol=0.03, atol=2e-3)
    assert_moments(guide, "w", mean, covariance.diag(), 2e-3)
    evidence = stats.multivariate_normal(cov=x @ x.T + 0.25 * torch.eye(40)).logpdf(y)
    assert -elbo().loss(linear_model, guide, x, y) == pytest.approx(evidence, abs=0.02)
    assert history.converged and history.loss[-1] * 40 == pytest.approx(-evidence, abs=0.01)


def test_raw_units_and_flat_priors():
    height = 170 + 10 * torch.randn(500)
    design, y = (
        torch.stack([torch.ones(500), height], 1),
        900 * height - 1e5 + 2e4 * torch.randn(500),
    )

    def model():
        beta = pyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        sigma = pyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.sample("obs", dist.Normal(design @ beta, sigma).to_event(1), obs=y)

    inverse = torch.linalg.inv(design.double().T @ design.double())
    best = inverse @ design.double().T @ y.double()
    variance = (y - design.double() @ best).square().sum() / 495
    assert_moments(posterior(model), "beta", best, variance * inverse.diag(), 0.03)


def test_skewed_posteriors_under_vague_priors():
    y = 0.5 * torch.randn(6)

    def model():
        precision = pyro.sample("precision", dist.Gamma(0.001, 0.001))
        pyro.sample("y", dist.Normal(0.0, precision.rsqrt()).expand([6]).to_event(1), obs=y)
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.factor("counts", shares.log() @ torch.tensor([1.0, 2.0, 5.0]))

    guide = posterior(model)
    assert_quantiles(
        guide, "precision", stats.gamma(3.001, scale=1 / (0.001 + y.square().sum() / 2))
    )
    truth = dist.Dirichlet(torch.tensor([2.0, 3.0, 6.0]))
    assert_moments(guide, "shares", truth.mean, truth.variance, 0.06)


EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools():
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", 8):
        pyro.sample(
            "obs", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), ERRORS), obs=EFFECTS
        )


@pytest.mark.parametrize("centred", [True, False])
def test_a_hierarchy_in_either_form_matches_quadrature(centred):
    model = schools if centred else poutine.reparam(schools, {"theta": LocScaleReparam(0.0)})
    tau = torch.linspace(0.005, 100, 10_000, dtype=torch.float64)
    marginal = dist.LowRankMultivariateNormal(
        tau.new_zeros(8), tau.new_full((8, 1), 5), tau[:, None] ** 2 + ERRORS**2
    )
    log_joint = marginal.log_prob(EFFECTS.double()) + dist.HalfCauchy(5.0).log_prob(tau)
    exact = tau[torch.searchsorted(log_joint.softmax(0).cumsum(0), tau.new_tensor(LEVELS))]
    guide = posterior(model)
    assert (guide.quantiles(LEVELS)["tau"] - exact).abs().mean() < 0.05 * 3.2
    evidence = float(log_joint.logsumexp(0)) + math.log(0.01)
    bound = -Trace_ELBO(4000, vectorize_particles=True).loss(model, guide)
    assert evidence - 0.1 < bound < evidence + 0.01


@pytest.mark.parametrize("share", [0.2, 0.8])
def test_separate_modes_get_components_by_their_mass(share):
    def model():
        parts = dist.Normal(torch.tensor([-4.0, 4.0]), torch.tensor([0.2, 0.6]))
        pyro.sample(
            "z", dist.MixtureSameFamily(dist.Categorical(torch.tensor([1 - share, share])), parts)
        )

    guide = posterior(model)
    assert (guide.components()["z"] > 0).float().mean() == pytest.approx(share, abs=1 / 64)
    ends = guide.quantiles([(1 - share) * 0.16, 1 - share * 0.16])["z"]
    assert ends.tolist() == pytest.approx([-4.2, 4.6], abs=0.12)


def test_masks_scales_and_factors_count_as_pyro_counts_them():
    y = torch.tensor([2.0, torch.nan, 2.0, 5.0])

    def model(y):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("pull", -((z - 1) ** 2))
        with pyro.plate("rows", 4), poutine.scale(scale=0.5), poutine.mask(mask=~y.isnan()):
            pyro.sample("obs", dist.Normal(z, 1.0), obs=y.nan_to_num())

    assert_moments(posterior(model, y), "z", (2 + 4.5) / 4.5, 1 / 4.5)


def test_a_subsampling_model_is_fitted_on_every_row_once():
    y = torch.randn(7)

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 7, subsample_size=3) as rows:
            pyro.sample(
                "obs", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y[rows]
            )

    guide = posterior(model, y)
    assert_moments(guide, "mu", y.sum() / 9, 2 / 9)
    assert_moments(guide, "z", (y + y.sum() / 9) / 2, torch.full((7,), 0.5 + 1 / 18))


def test_marked_discrete_latents_are_summed_out_in_batches():
    y, calls = torch.tensor([2.5, 3.0, 0.2, 3.5, -0.4, 2.0]), []

    def model(y):
        calls.append(1)
        mean = pyro.sample("mean", dist.Normal(2.0, 1.0))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.6), infer={"enumerate": "parallel"})
            pyro.sample("obs", dist.Normal(z * mean, 1.0), obs=y)

    guide, grid = posterior(model, y), torch.linspace(-3, 8, 2000)[:, None]
    assert len(calls) < 300
    rows = (
        0.6 * dist.Normal(grid, 1.0).log_prob(y).exp()
        + 0.4 * dist.Normal(0.0, 1.0).log_prob(y).exp()
    )
    weights = (rows.log().sum(1) + dist.Normal(2.0, 1.0).log_prob(grid[:, 0])).softmax(0)
    mean = weights @ grid
    assert_moments(guide, "mean", mean, weights @ (grid - mean) ** 2, 0.05)
    assert math.isfinite(SVI(model, guide, pyro.optim.Adam({}), TraceEnum_ELBO()).step(y))


def test_a_models_params_reach_the_maximum_of_the_evidence():
    y = 30 + 3 * torch.randn(20)

    def model(y):
        level = pyro.param("level", torch.tensor(0.0))
        spread = pyro.param("spread", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(y)):
            pyro.sample(
                "obs", dist.Normal(pyro.sample("z", dist.Normal(level, spread)), 1.0), obs=y
            )

    posterior(model, y)
    assert pyro.param("level").item() == pytest.approx(y.mean().item(), abs=0.02)
    assert pyro.param("spread").item() == pytest.approx(
        (y.var(correction=0) - 1).sqrt().item(), rel=0.01
    )


def test_a_model_that_vmap_cannot_run():
    x, y = line(20, 1)

    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample(
            "obs", dist.Normal(x[:, 0] * (w if w.item() > -50 else -w), 0.5).to_event(1), obs=y
        )

    assert_moments(posterior(model, x, y), "w", *exact_posterior(x, y))


def test_many_latents_keep_the_correlations_that_matter():
    count, y = 700, 2 + 1.5 * torch.randn(700)

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", count):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("obs", dist.Normal(mu + z, 0.2), obs=y)

    guide, variance = posterior(model, y), 1 / (0.01 + count / 1.04)
    assert sum(tensor.numel() for tensor in guide.buffers()) < 50 * count
    assert_moments(guide, "mu", variance * y.sum() / 1.04, variance, 0.05)
    mean = (y - variance * y.sum() / 1.04) / 1.04
    assert_moments(guide, "z", mean, torch.full((count,), 0.04 / 1.04 + variance / 1.04**2), 0.05)


def test_a_trained_networks_output_layer_runs_the_backbone_once():
    (x, y), calls = line(200), []
    net = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1, bias=False))
    features, before = net.eval()[:3](x).detach(), net.train()[0].weight.clone()
    model = lift(net, lambda f: dist.Normal(f[:, 0], 0.5), num_data=200, sites="output")
    net[0].register_forward_hook(lambda *_: calls.append(1))
    guide, (mean, covariance) = posterior(model, x, y), exact_posterior(features, y)
    assert len(calls) == 1 and torch.equal(net[0].weight, before) and not net[1].num_batches_tracked
    assert_moments(guide, "3.weight", mean, covariance.diag())
    disagreement = predict(model, guide, x).disagreement.mean().item()
    assert disagreement == pytest.approx(
        (features @ covariance * features).sum(1).mean().item(), rel=0.15
    )


def test_a_lifted_models_noise_is_fitted_too():
    model = lift(nn.Linear(3, 1), "normal", num_data=400)
    posterior(model, *line(400, noise=30))
    assert model.likelihood.log_scale.exp().item() == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize("particles", [1, 16])
def test_stock_svi_trains_it_from_the_start_and_moves_it_to_other_data(particles):
    (x, y), guide = line(), EnsemblePatchGuide.posterior(linear_model, 8)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.3, "lrd": 0.995})
    svi = SVI(linear_model, guide, optimizer, Trace_ELBO(particles, vectorize_particles=True))
    guide(x)  # Without its observations, this must not fix the coordinates.
    svi.step(x, y)
    moved = y + 0.3 * x[:, 0]
    for _ in range(800):
        svi.step(x, moved)
    mean, covariance = exact_posterior(x, moved)
    assert_moments(guide, "w", mean, covariance.diag(), 0.2)


def observed(prior, likelihood):
    def model(y):
        latent = pyro.sample("z", prior)
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", likelihood(latent), obs=y)

    return model


def test_an_angle_has_one_mode_wherever_it_lies():
    y = dist.VonMises(torch.tensor(3.1), torch.tensor(3.0)).sample((20,))
    guide = posterior(observed(dist.VonMises(0.0, 1e-3), lambda z: dist.VonMises(z, 3.0)), y)
    resultant = 3 * torch.polar(torch.ones(20), y).sum()
    assert (guide.mean()["z"] - resultant.angle()).cos() > 0.999
    assert guide.variance()["z"] == pytest.approx(1 / float(resultant.abs()), rel=0.1)


def test_large_numbers_keep_their_precision_or_are_refused():
    y, model = (
        1e9 + torch.randn(25, dtype=torch.float64),
        observed(dist.Normal(0.0, 1e9), lambda z: dist.Normal(z, 1.0)),
    )
    assert posterior(model, y).variance()["z"].sqrt() == pytest.approx(0.2, rel=0.05)
    with pytest.raises(ValueError, match="double precision"):
        posterior(model, y.float())


@pytest.mark.filterwarnings("ignore")
def test_a_fit_stays_where_the_observations_are_possible():
    y = 4 * torch.rand(20)
    model = observed(dist.LogNormal(2.0, 0.3), lambda z: dist.Uniform(0.0, z, validate_args=False))
    assert y.max() < posterior(model, y).median()["z"] < 1.3 * y.max()


def test_a_funnel_whose_prior_is_a_factor_is_straightened():
    def model():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (9,)))
        pyro.factor("prior", dist.Normal(0.0, (v / 2).exp()).log_prob(x).sum())

    assert posterior(model).variance()["v"].sqrt() == pytest.approx(3, rel=0.05)


def test_it_is_fitted_under_another_default_device():
    x, y = line()

    def model(x, y):
        w = pyro.sample("w", dist.Normal(x.new_zeros(3), 1.0).to_event(1))
        pyro.sample("obs", dist.Normal(x @ w, 0.5).to_event(1), obs=y)

    with torch.device("meta"):
        mean = posterior(model, x, y).mean()["w"]
    torch.testing.assert_close(mean, exact_posterior(x, y)[0], atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_fit_keeps_to_a_support_outside_which_the_density_formula_is_finite():
    def delayed(start):
        return dist.TransformedDistribution(
            dist.Exponential(2.0), dist.transforms.AffineTransform(start, 1.0)
        )

    y = delayed(5.0).sample((25,))
    start = posterior(observed(dist.Normal(0.0, 4.0), delayed), y).median()["z"]
    assert y.min() - 0.2 < start < y.min()
