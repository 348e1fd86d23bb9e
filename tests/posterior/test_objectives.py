"""What works with ``AutoNormal`` takes the posterior guide to the posterior too."""

import copy
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.autoguide import init_to_value
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, load, predict, save
from pyro_empatch.diagnostics import log_evidence

from ..scenarios import fit, posterior

pytestmark = pytest.mark.filterwarnings("ignore")
PARTICLES = {"num_particles": 16, "vectorize_particles": True, "max_plate_nesting": 1}
OBJECTIVES = {
    "Trace": infer.Trace_ELBO,
    "TraceGraph": infer.TraceGraph_ELBO,
    "TraceMeanField": infer.TraceMeanField_ELBO,
    "TraceEnum": partial(infer.TraceEnum_ELBO, strict_enumeration_warning=False),
    "TraceTMC": partial(infer.TraceTMC_ELBO, strict_enumeration_warning=False),
    "JitTrace": infer.JitTrace_ELBO,
    "JitTraceGraph": infer.JitTraceGraph_ELBO,
    "JitTraceMeanField": infer.JitTraceMeanField_ELBO,
    "JitTraceEnum": partial(infer.JitTraceEnum_ELBO, strict_enumeration_warning=False),
    "Renyi": partial(infer.RenyiELBO, alpha=0.5),
    "TraceTailAdaptive": infer.TraceTailAdaptive_ELBO,
    "ReweightedWakeSleep": partial(infer.ReweightedWakeSleep, model_has_params=False),
}


def counts(y):
    rate = pyro.sample("rate", dist.Gamma(y.new_tensor(2.0), 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("obs", dist.Poisson(rate), obs=y)


def train(model, guide, *args, elbo=None, steps=300, lr=0.05):
    optimizer = pyro.optim.ClippedAdam({"lr": lr, "lrd": 0.1 ** (1 / steps)})
    svi = infer.SVI(model, guide, optimizer, elbo or infer.Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_it_leaves_a_wrong_start_for_the_conjugate_posterior(name, dtype):
    y, guide = torch.full((24,), 4.0, dtype=dtype), EnsemblePatchGuide(counts)
    guide(y[:8] - 1)
    train(counts, guide, y, elbo=OBJECTIVES[name](**PARTICLES))
    mean, deviation = 98 / 25, 98**0.5 / 25  # Gamma(2 + Σy, 1 + 24)
    assert guide.mean()["rate"].dtype == dtype
    assert guide.mean()["rate"] == pytest.approx(mean, abs=0.15 * deviation)
    assert guide.variance()["rate"].sqrt() == pytest.approx(deviation, rel=0.12)


def test_a_compiled_objective_leaves_a_far_start_and_follows_a_load():
    y, guide = torch.full((2400,), 4.0), EnsemblePatchGuide(counts)
    guide(y - 3)  # That is about seventy deviations off.
    start = copy.deepcopy(guide.state_dict())
    svi = infer.SVI(counts, guide, pyro.optim.Adam({"lr": 0.05}), infer.JitTrace_ELBO())
    first = svi.step(y)
    for _ in range(250):
        svi.step(y)
        guide(y)
    assert guide.mean()["rate"] == pytest.approx(9602 / 2401, abs=0.005)
    assert guide.variance()["rate"].sqrt() == pytest.approx(9602**0.5 / 2401, rel=0.1)
    guide.load_state_dict(start)
    assert svi.step(y) == pytest.approx(first, rel=0.1)


def test_a_mixture_with_its_assignments_blocked_starts_at_its_posterior():
    @infer.config_enumerate
    def mixture(y, weights=None):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            kind = pyro.sample("kind", dist.Bernoulli(share))
            pyro.sample("obs", dist.Normal(20 * kind, 1.0), obs=y)

    y, exact = torch.randn(100) + 20 * (torch.arange(100) < 30), dist.Beta(31.0, 71.0)
    for seen in ({"hide": ["kind"]}, {"expose": ["share"]}):
        guide = EnsemblePatchGuide(poutine.block(mixture, **seen))
        train(mixture, guide, y, elbo=infer.TraceEnum_ELBO(max_plate_nesting=1), steps=3)
        assert guide.mean()["share"] == pytest.approx(exact.mean.item(), abs=0.005)
        assert guide.variance()["share"] == pytest.approx(exact.variance.item(), rel=0.15)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.5}])
def test_the_median_is_a_start_for_condition_and_nuts(options):
    def model():
        pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("factor", dist.LKJCholesky(3))

    train(model, guide := EnsemblePatchGuide(model, **options), steps=2)
    median = guide.median()
    assert median["shares"].sum() == pytest.approx(1, abs=1e-5)
    assert poutine.trace(poutine.condition(model, median)).get_trace().log_prob_sum().isfinite()
    infer.MCMC(
        infer.NUTS(model, init_strategy=init_to_value(values=median)), 1, 1, disable_progbar=True
    ).run()


def test_a_long_model_spends_its_start_in_fewer_runs():
    def runs(length):
        def model():
            calls.append(1)
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            for _ in range(length):
                level = level + 0.001 * level.sin()
            pyro.sample("obs", dist.Cauchy(level * level, 0.1), obs=torch.tensor(4.0))

        calls = []
        EnsemblePatchGuide(model)()
        return len(calls)

    assert runs(3000) < 60 < runs(1)


def with_gaps(x, seen=None, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", dist.LogNormal(slope * x, 0.5), obs=y, obs_mask=seen)


@pytest.mark.parametrize("by_steps", [False, True])
def test_obs_mask_imputes_and_then_predicts_new_rows(by_steps, tmp_path):
    x, seen = torch.randn(12), torch.arange(12) % 4 > 0
    y = (2 * x + 0.5 * torch.randn(12)).exp().where(seen, 99.0)
    guide, options = EnsemblePatchGuide(with_gaps), {"epochs": 150, "lr": 0.3} if by_steps else {}
    fit(with_gaps, guide, (x, seen, y), **options)
    known, logs = x[seen], y[seen].log()
    slope = known @ logs / (known @ known + 0.25)
    assert_close(guide.median()["obs_unobserved"][~seen].log(), slope * x[~seen], atol=0.05, rtol=0)
    marginal = dist.MultivariateNormal(0 * known, known.outer(known) + 0.25 * torch.eye(9))
    exact = (marginal.log_prob(logs) - logs.sum()).item()
    assert log_evidence(with_gaps, guide, (x, seen, y)).estimate == pytest.approx(exact, abs=0.05)
    save(tmp_path / "fit", with_gaps, guide)
    load(tmp_path / "fit", with_gaps, loaded := EnsemblePatchGuide(with_gaps))
    new = torch.ones(7)
    assert_close(predict(with_gaps, loaded, new).mean, predict(with_gaps, guide, new).mean)
    assert_close(loaded.median(x, seen, y), guide.median())


@pytest.mark.parametrize("asked", [[0, 1], [0, 7]])
def test_a_loaded_hierarchy_predicts_any_groups(asked, tmp_path):
    def shops(shop, y=None):
        with pyro.plate("shops", int(shop.max()) + 1):
            level = pyro.sample("level", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(shop)):
            pyro.sample("obs", dist.Normal(level[shop], 0.5), obs=y)

    shop, asked = torch.arange(5).repeat(8), torch.tensor(asked)
    guide = posterior(shops, shop, 1.0 + shop)
    save(tmp_path / "fit", shops, guide)
    load(tmp_path / "fit", shops, loaded := EnsemblePatchGuide(shops))
    assert_close(predict(shops, loaded, asked).mean, predict(shops, guide, asked).mean)
    assert loaded(shop, 1.0 + shop)["level"].shape == (5,)


@pytest.mark.slow
def test_a_sparse_gamma_model_ends_no_worse_than_auto_normal():
    pixels = dist.Poisson(dist.Gamma(0.3, 0.3).sample((30, 3)) @ torch.rand(3, 20) * 4).sample()

    def factors():
        weights = pyro.sample("weights", dist.Gamma(0.1, 0.3).expand([4, 20]).to_event(2))
        with pyro.plate("rows", 30):
            top = pyro.sample("top", dist.Gamma(0.1, 0.1).expand([4]).to_event(1))
            pyro.sample("obs", dist.Poisson(top @ weights).to_event(1), obs=pixels)

    ours, theirs = (
        torch.tensor(train(factors, kind(factors), steps=600))
        for kind in (EnsemblePatchGuide, infer.autoguide.AutoNormal)
    )
    assert ours.isfinite().all() and ours[-200:].mean() < theirs[-200:].mean()
