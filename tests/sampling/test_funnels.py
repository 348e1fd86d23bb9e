"""Latents that are correlated given their scale, against the closed forms of a normal model."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

from pyro_empatch import sample
from pyro_empatch.diagnostics import log_evidence
from pyro_empatch.posterior.gaussian import narrow
from pyro_empatch.posterior.solve import solve
from pyro_empatch.prediction.kinds import resolve
from pyro_empatch.sampling.coordinates import chain_start
from pyro_empatch.sampling.funnel import Funnel, measured_funnel
from pyro_empatch.sampling.proposal import Proposal, private_posterior
from pyro_empatch.sampling.scales import find_scales

NOISE = 0.3
FORMS = {
    "standardised steps": (1.0, -2.0),
    "steps": (0.0, -2.0),
    "a variance": (0.5, -1.0),
    "a precision": (-0.5, 1.0),
    "a log scale": (1.0, -2.0),
}
"""Ways to write one random walk, each with its gain and its power."""


def normals(name, size, scale=1.0):
    return pyro.sample(name, dist.Normal(torch.zeros(size), scale).to_event(1))


def walk_data(size):
    generator = torch.Generator().manual_seed(0)
    steps, errors = torch.randn(2, size, generator=generator)
    return 0.3 * steps.cumsum(0) + NOISE * errors


def walk(form, y):
    """Its first latent is the scale, and the steps' deviation is LogNormal(−1, 1) in each form."""

    def model():
        if form == "a log scale":
            tau = pyro.sample("scale", dist.Normal(-1.0, 1.0)).exp()
        else:
            power = {"a variance": 2.0, "a precision": -2.0}.get(form, 1.0)
            tau = pyro.sample("scale", dist.LogNormal(-power, abs(power))) ** (1 / power)
        steps = normals("x", len(y), tau) if form == "steps" else tau * normals("x", len(y))
        level = pyro.sample("mu", dist.Normal(0.0, 2.0)) + steps.cumsum(-1)
        pyro.sample("y", dist.Normal(level, NOISE).to_event(1), obs=y)

    return model


def exact_marginal(log_tau, y):
    """log p(log τ, y), in which the walk is integrated out."""
    days = torch.arange(1, len(y) + 1).double()
    walks = days.minimum(days[:, None]) * (2 * log_tau).exp()[:, None, None]
    given = dist.MultivariateNormal(0 * days, 4 + walks + NOISE**2 * torch.eye(len(y)))
    return given.log_prob(y.double()) + dist.Normal(-1.0, 1.0).log_prob(log_tau)


def joint_of(model):
    return Proposal(resolve(model, private_posterior(model)), [()]).log_joint()


@pytest.mark.parametrize("form", FORMS)
def test_a_scale_is_found_however_it_is_written(form):
    with joint_of(walk(form, walk_data(12))) as joint:
        scales = find_scales(joint, joint.start, narrow(joint.start))
    gain, power = FORMS[form]
    assert scales.parents.tolist() == [0] and scales.children.tolist() == list(range(1, 14))
    assert scales.gains.tolist() == [[gain] * 12 + [0]]
    assert float(scales.powers) == pytest.approx(power, abs=0.01)


def test_a_shape_is_no_scale():
    def model():
        wave = pyro.sample("frequency", dist.LogNormal(1.0, 0.1)) * torch.arange(6.0)
        pyro.sample("y", dist.Normal(normals("x", 6) * wave.sin(), 0.1).to_event(1), obs=wave * 0)

    with joint_of(model) as joint:
        assert find_scales(joint, joint.start, narrow(joint.start)) is None


@pytest.mark.parametrize(("form", "reach"), [("steps", 3.0), ("standardised steps", 0.3)])
def test_in_a_funnels_coordinates_a_normal_models_latents_are_standard(form, reach):
    with joint_of(walk(form, y := walk_data(12))) as joint:
        scales = find_scales(joint, joint.start, narrow(joint.start))
        funnel = measured_funnel(joint, scales, joint.start, 0.1 * torch.eye(13).double())
        points = torch.randn(20, 14).double()
        points[:, 0] = joint.start[0] + torch.linspace(-reach, reach, 20)
        latents, log_det = funnel(points)
        log_prob = joint(latents).log_prob + log_det
    standard = dist.Normal(0.0, 1.0).log_prob(points[:, 1:]).sum(1)
    assert_close(log_prob, exact_marginal(points[:, 0], y) + standard, atol=0.03, rtol=0)


@pytest.mark.parametrize(("form", "log_scale"), [("standardised steps", -4), ("steps", -200)])
def test_a_funnels_jacobian_is_autograds_far_from_its_centre(form, log_scale):
    with joint_of(walk(form, walk_data(5))) as joint:
        scales = find_scales(joint, joint.start, narrow(joint.start))
        funnel = measured_funnel(joint, scales, joint.start, torch.eye(6).double())
    point = torch.randn(7).double().index_fill(0, torch.tensor(0), log_scale)
    jacobian = torch.autograd.functional.jacobian(lambda y: funnel(y)[0], point)
    assert_close(funnel(point)[1], jacobian.slogdet().logabsdet, atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["steps", "standardised steps"])
def test_chains_and_the_evidence_of_a_walk_are_exact(form):
    model, grid = walk(form, y := walk_data(40)), torch.linspace(-4, 1, 501).double()
    with joint_of(model) as joint:
        start = chain_start(joint, solve(joint, 1, 0, effort="rough"))
        assert isinstance(start.transport, Funnel)
    chains, marginal = sample(model, seed=0, progress=False), exact_marginal(grid, y)
    mean = marginal.softmax(0) @ grid
    deviation = (marginal.softmax(0) @ (grid - mean).square()).sqrt()
    draws = chains.get_samples()
    standard = (draws["scale"].log() - mean) / deviation
    assert chains.converged and abs(standard.mean()) < 0.1 and abs(standard.std() - 1) < 0.1
    first = {name: values[0] for name, values in draws.items()}
    log_prob = pyro.poutine.trace(pyro.condition(model, first)).get_trace().log_prob_sum()
    lp = float(log_prob + first["scale"].log())
    assert float(chains.sample_stats["lp"][0, 0]) == pytest.approx(lp, abs=0.01)
    exact = float(marginal.logsumexp(0)) + math.log(0.01)
    assert log_evidence(model, chains, seed=0).estimate == pytest.approx(exact, abs=0.05)


def test_a_funnel_that_is_stiff_in_a_scales_tail_is_not_taken(monkeypatch):
    """Crossed factors share no axes, so their funnel is wrong where one scale nears zero."""
    generator, sizes = torch.Generator().manual_seed(0), (6, 12, 20)
    levels = [torch.randint(size, (300,), generator=generator) for size in sizes]
    effects = [torch.randn(size, generator=generator) for size in sizes]
    y = 0.5 * (effects[1][levels[1]] + effects[2][levels[2]]) + torch.randn(
        300, generator=generator
    )

    def model():
        f = pyro.sample("mu", dist.Normal(0.0, 2.0))
        for size, level in zip(sizes, levels, strict=True):
            f = (
                f
                + pyro.sample(f"tau{size}", dist.HalfNormal(1.0)) * normals(f"z{size}", size)[level]
            )
        pyro.sample("y", dist.Normal(f, 1.0).to_event(1), obs=y)

    monkeypatch.setattr("pyro_empatch.sampling.coordinates._LEAST_GAIN", -0.7)
    with joint_of(model) as joint:
        solution = solve(joint, 1, 0, effort="rough")
        assert not isinstance(chain_start(joint, solution).transport, Funnel)
        monkeypatch.setattr("pyro_empatch.sampling.coordinates._TAIL", 0.0)
        assert isinstance(chain_start(joint, solution).transport, Funnel)


def test_a_funnel_is_taken_where_the_guide_has_no_density_in_a_tail(monkeypatch):
    monkeypatch.setattr(
        "pyro_empatch.sampling.coordinates._stiffness",
        lambda joint, start, *_: 1.0 if isinstance(start.transport, Funnel) else math.inf,
    )
    with joint_of(walk("standardised steps", walk_data(40))) as joint:
        assert isinstance(chain_start(joint, solve(joint, 1, 0, effort="rough")).transport, Funnel)
