"""What Pyro's own autoguides promise, for the plain guide and the posterior guide alike."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO
from pyro.infer.autoguide import init_to_feasible, init_to_mean, init_to_median, init_to_sample
from pyro.infer.reparam import ProjectedNormalReparam

from pyro_empatch import EnsemblePatchGuide

KINDS = pytest.mark.parametrize("kind", [EnsemblePatchGuide, EnsemblePatchGuide.posterior])
STARTS = pytest.mark.parametrize(
    "start", [None, init_to_feasible, init_to_mean, init_to_median, init_to_sample]
)


@KINDS
def test_the_density_is_at_an_auxiliary_site_and_only_a_jacobian_at_a_latent(kind):
    def model():
        pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("s", dist.LogNormal(0.0, 1.0))

    trace = poutine.trace(kind(model)).get_trace()
    trace.compute_log_prob()
    (density,) = (node for name, node in trace.nodes.items() if name.endswith("_latent"))
    assert density["infer"]["is_auxiliary"] and density["log_prob_sum"] != 0
    assert trace.nodes["z"]["log_prob_sum"] == 0
    torch.testing.assert_close(trace.nodes["s"]["log_prob_sum"], -trace.nodes["s"]["value"].log())


@KINDS
@STARTS
def test_every_shape_under_every_elbo(kind, start):
    def model():
        pyro.sample(
            "masked", dist.Normal(0.0, 1.0).expand([2]).mask(torch.arange(2) > 0).to_event(1)
        )
        pyro.sample("joint", dist.MultivariateNormal(torch.zeros(2), torch.eye(2)))
        pyro.sample("root", dist.LKJCholesky(2, torch.tensor(1.0)))
        with pyro.plate("plate", 3):
            pyro.sample("simplex", dist.Dirichlet(torch.ones(3)))

    guide = kind(model, init_loc_fn=start)
    for elbo in (Trace_ELBO, TraceGraph_ELBO, TraceEnum_ELBO):
        options = {"vectorize_particles": True, "strict_enumeration_warning": False}
        assert all(abs(elbo(count, **options).loss(model, guide)) < 1e9 for count in (1, 4))
    draws = Predictive(model, guide=guide, num_samples=5, parallel=True, return_sites=["simplex"])()
    assert draws["simplex"].shape == (5, 3, 3) and guide.median()["root"].shape == (2, 2)


@KINDS
def test_medians_after_short_training(kind):
    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.LogNormal(0.0, 1.0))
        pyro.sample("z", dist.Beta(2.0, 2.0))

    optimizer = pyro.optim.Adam({"lr": 0.02, "betas": (0.8, 0.99)})
    svi = SVI(model, guide := kind(model), optimizer, Trace_ELBO(100, vectorize_particles=True))
    for _ in range(100):
        svi.step()
    assert [v.item() for v in guide.median().values()] == pytest.approx([0, 1, 0.5], abs=0.1)


def test_the_median_starts_at_the_users_value():
    values = {"x": torch.randn(()), "y": torch.randn(5).exp()}

    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.LogNormal(torch.zeros(5), 1.0).to_event(1))

    guide = EnsemblePatchGuide(model, init_loc_fn=lambda site: values[site["name"]])
    torch.testing.assert_close(guide.median(), values)
    mixture = EnsemblePatchGuide(model, init_loc_fn=lambda site: values[site["name"]], sigma=1e-6)
    torch.testing.assert_close(mixture.median(), values)
    assert mixture.variance()["x"] == pytest.approx(0.09)


@KINDS
@pytest.mark.parametrize("independent", [False, True])
@pytest.mark.slow
def test_two_subsampled_plates_of_the_users_own(kind, independent):
    data = torch.randn(6, 6)

    def plates(data):
        return [
            pyro.plate(name, 6, subsample_size=4, dim=dim) for name, dim in (("a", -2), ("b", -1))
        ]

    def model(data):
        a, b = (
            plates(data)
            if independent
            else (pyro.plate("a", 6, dim=-2), pyro.plate("b", 6, dim=-1))
        )
        with a:
            row = pyro.sample("row", dist.Normal(0.0, 1.0))
        with b:
            column = pyro.sample("column", dist.Normal(0.0, 1.0))
        with a, b:
            pyro.sample(
                "obs", dist.Normal(row + column, 1.0), obs=pyro.subsample(data, event_dim=0)
            )

    guide = kind(model, create_plates=plates)
    svi = SVI(
        model,
        guide,
        pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985}),
        Trace_ELBO(8, vectorize_particles=True),
    )
    for _ in range(200):
        svi.step(data)
    design = torch.cat([torch.eye(6).repeat_interleave(6, 0), torch.eye(6).repeat(6, 1)], 1)
    exact = torch.linalg.solve(design.T @ design + torch.eye(12), design.T @ data.flatten())
    means = torch.cat([mean.flatten() for mean in guide.mean().values()])
    torch.testing.assert_close(means, exact, atol=0.15, rtol=0)


@KINDS
def test_a_discrete_latent_gets_a_helpful_error(kind):
    with pytest.raises(ValueError, match=r"'k' is discrete.*enumeration\.html"):
        kind(lambda: pyro.sample("k", dist.Bernoulli(pyro.sample("p", dist.Beta(2.0, 2.0)))))()


def directions():
    x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    y = pyro.sample("y", dist.ProjectedNormal(x))
    pyro.sample("obs", dist.Normal(y, 0.1).to_event(1), obs=torch.tensor([1.0, 0.0, 0.0]))


@KINDS
@STARTS
def test_a_sphere_needs_its_reparameteriser(kind, start):
    with pytest.raises(ValueError, match="ProjectedNormalReparam"):
        kind(directions, init_loc_fn=start)()
    model = poutine.reparam(directions, {"y": ProjectedNormalReparam()})
    with poutine.mask(mask=False):  # This only draws, so a posterior guide is spared its fit.
        assert list(kind(model, init_loc_fn=start)()) == ["x", "y_normal"]


def test_a_point_estimate_lives_on_the_sphere():
    guide = EnsemblePatchGuide.map(directions)
    svi = SVI(directions, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(300):
        svi.step()
    torch.testing.assert_close(guide.median()["y"], torch.eye(3)[0], atol=0.02, rtol=0)
