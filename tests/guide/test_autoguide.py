"""The guide among Pyro's own tools."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuide, AutoGuideList, AutoNormal, init_to_sample, init_to_value
from pyro.nn import PyroModule, PyroSample
from scipy import stats
from torch import nn

from pyro_empatch import EnsemblePatchGuide, lift, predict
from pyro_empatch.network import init_to_network

from ..scenarios import (
    COUPLINGS,
    assert_same,
    choosing,
    classes,
    classifier,
    fit,
    free_classifier,
    line,
    linear_model,
    small_net,
    state_of,
)


def train(model, guide, *args, steps=3, lr=0.05):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": lr}), Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("stock_svi", [False, True])
def test_stock_training_moves_the_patch_and_the_backbone(local, stock_svi):
    x, y = classes()
    with pyro.settings.context(module_local_params=local):
        model, guide = classifier()
        before = state_of(model, guide)
        if stock_svi:
            losses = train(model, guide, x, y, steps=30)
        else:
            loss = Trace_ELBO(num_particles=2)(model, guide)
            optimizer, losses = torch.optim.Adam(loss.parameters(), 0.05), []
            for _ in range(30):
                optimizer.zero_grad()
                losses.append(loss(x, y))
                losses[-1].backward()
                optimizer.step()
    assert isinstance(guide, AutoGuide) and losses[-1] < losses[0] - 15
    after = state_of(model, guide)
    still = {name for name in before if torch.equal(before[name], after[name])}
    originals = {f"net.{name}" for name in model.site_names}
    assert still == originals | {
        "weights",
        "gain_sigma",
        "mixing",
        "likelihood.temperature",
        "settings",
    }
    assert bool(pyro.get_param_store().keys()) != local


@pytest.mark.parametrize("clear", [False, True])
def test_two_pairs_do_not_touch_each_other(clear):
    x, y = classes()
    first, second = classifier(), classifier()
    train(*first, x, y)
    kept, start = state_of(*first), state_of(*second)
    if clear:
        pyro.clear_param_store()
    train(*second, x, y)
    first[1](x, y)
    assert_same(state_of(*first), kept)
    assert not torch.equal(start["net.0.weight"], second[0].net[0].weight)


def test_param_store_round_trip():
    x, y = classes()
    model, guide = classifier(nn.LayerNorm)
    train(model, guide, x, y)
    kept, stored = state_of(model, guide), copy.deepcopy(pyro.get_param_store().get_state())
    train(model, guide, x, y)
    pyro.get_param_store().set_state(stored)
    Trace_ELBO().loss(model, guide, x, y)
    assert_same(state_of(model, guide), kept)


SUPPORTS = [
    lambda: dist.Normal(torch.zeros(2), 1).to_event(1),
    lambda: dist.HalfCauchy(1.0),
    lambda: dist.Beta(2.0, 3.0),
    lambda: dist.Uniform(-3.0, 5.0),
    lambda: dist.Dirichlet(torch.ones(3)),
    lambda: dist.LKJCholesky(3, 1.0),
    lambda: dist.Gamma(torch.ones(2, 3), 1).to_event(2),
]


@pytest.mark.parametrize("seed", range(28))
def test_any_shape_support_coupling_and_weights(seed, double):
    """Vectorised particles give what the same draws give one at a time."""
    pyro.set_rng_seed(seed)
    prior, coupling = SUPPORTS[seed % 7], COUPLINGS[seed % 4]
    count, outer, inner = torch.randint(1, 5, (3,)).tolist()

    def model():
        pyro.sample("a", prior())
        with pyro.plate("inner", inner, dim=-1):
            pyro.sample("b", prior())
            with pyro.plate("outer", outer, dim=-2):
                pyro.sample("c", prior())

    weights = dist.Dirichlet(torch.ones(count)).sample()
    guide = EnsemblePatchGuide(
        model, count, sites=["a", "c"], weights=weights, coupling=coupling, sigma=0
    )
    guide()
    with pyro.plate("particles", 6, dim=-3):
        together = poutine.trace(guide).get_trace()
    for i, uniform in enumerate(together.nodes[guide.component_site]["value"][:, 0, 0]):
        alone = choosing(guide, torch.searchsorted(weights.cumsum(0), uniform.double()))()
        for name, value in alone.items():
            torch.testing.assert_close(together.nodes[name]["value"][i].view_as(value), value)
    noisy = EnsemblePatchGuide(model, count, weights=weights, coupling=coupling, sigma=0.1)
    assert Trace_ELBO(3, vectorize_particles=True).differentiable_loss(model, noisy).isfinite()
    assert (
        noisy.mean()["c"].shape == noisy.median()["c"].shape == (outer, inner, *prior().event_shape)
    )
    assert prior().support.check(noisy.components(constrained=True)["c"]).all()


def test_marginals_of_a_positive_site_are_a_lognormal_mixtures(double):
    guide = EnsemblePatchGuide(
        lambda: pyro.sample("s", dist.Exponential(1.0)), 2, weights=[0.4, 0.6], sigma=0.3
    )
    parts = [stats.lognorm(0.3, scale=m) for m in guide.components(constrained=True)["s"].tolist()]
    mean = 0.4 * parts[0].mean() + 0.6 * parts[1].mean()
    assert guide.mean()["s"].item() == pytest.approx(mean)
    square = 0.4 * parts[0].moment(2) + 0.6 * parts[1].moment(2)
    assert guide.variance()["s"].item() == pytest.approx(square - mean**2)
    low, middle = guide.quantiles([0.1, 0.5])["s"].tolist()
    assert 0.4 * parts[0].cdf(low) + 0.6 * parts[1].cdf(low) == pytest.approx(0.1)
    assert guide.median()["s"].item() == middle


@pytest.mark.parametrize("own_plates", [False, True])
@pytest.mark.parametrize("particles", [1, 3])
@pytest.mark.slow
def test_subsampled_local_latents_find_their_own_rows(own_plates, particles):
    y = torch.linspace(-2, 2, 8)

    def plate(y):
        return pyro.plate("data", 8, subsample_size=4)

    def model(y):
        with plate(y) as rows:
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("obs", dist.Normal(z, 1.0), obs=y[rows])

    guide = EnsemblePatchGuide(model, 3, sigma=1e-6, create_plates=plate if own_plates else None)
    elbo = Trace_ELBO(particles, vectorize_particles=True)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), elbo)
    for _ in range(300):
        svi.step(y)
    torch.testing.assert_close(guide.components()["z"], (y / 2).expand(3, 8), atol=0.03, rtol=0)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_each_component(parallel):
    x, y = line(5)
    guide = EnsemblePatchGuide(linear_model, 3, sigma=0, weights=[0.1, 0.3, 0.6])
    guide(x, y)
    draws = Predictive(guide, num_samples=600, parallel=parallel)
    w = draws(x)["w"].reshape(600, 1, 3)
    shares = (w == guide.components()["w"]).all(-1).float().mean(0)
    torch.testing.assert_close(shares, guide.weights.float(), atol=0.06, rtol=0)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_on_a_lifted_network_runs_each_draw(parallel):
    x, _ = line(7)
    model = lift(nn.Linear(3, 1), lambda f: dist.Normal(f[:, 0], 1e-5), num_data=7)
    guide = EnsemblePatchGuide(model, init_spread=2)
    sites = ["obs", "weight", "bias"]
    draws = Predictive(model, guide=guide, num_samples=9, return_sites=sites, parallel=parallel)(x)
    expected = draws["weight"].view(9, 3) @ x.T + draws["bias"].view(9, 1)
    torch.testing.assert_close(draws["obs"], expected, atol=1e-3, rtol=0)
    assert expected.std(0).min() > 0.1


def test_vectorised_particles_through_a_convolution():
    net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(4, 3))
    x, y = classes()
    model = lift(net, "categorical", num_data=40)
    guide = EnsemblePatchGuide(model, 2, coupling="joint", sigma=0, init_spread=2)
    losses = [Trace_ELBO().loss(model, choosing(guide, [k]), x[:, None], y) for k in range(2)]
    average = Trace_ELBO(400, vectorize_particles=True).loss(model, guide, x[:, None], y)
    assert average == pytest.approx(sum(losses) / 2, abs=0.1 * abs(losses[0] - losses[1]))


def test_in_a_guide_list_beside_autonormal():
    x, y = classes()
    model = lift(small_net(), "categorical", num_data=40)
    head = ["3.weight", "3.bias"]
    guide = AutoGuideList(model)
    guide.append(EnsemblePatchGuide(poutine.block(model, hide=head)))
    guide.append(AutoNormal(poutine.block(model, expose=head), init_loc_fn=init_to_network))
    guide(x, y)
    assert model.net[1].num_batches_tracked == 0
    torch.testing.assert_close(guide.median()["3.weight"], model.net[3].weight)
    losses = train(model, guide, x, y, steps=40)
    assert losses[-1] < losses[0] - 15 and set(guide[0].components()) == {"1.weight", "1.bias"}
    assert guide.quantiles([0.1, 0.9])["1.weight"].shape == (2, 6)
    assert (predict(model, guide, x).mean.argmax(1) == y).float().mean() > 0.8


class OwnNetwork(PyroModule):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.out = PyroModule[nn.Linear](6, 3)
        self.out.weight = PyroSample(dist.Normal(0.0, 1.0).expand([3, 6]).to_event(2))
        self.out.bias = PyroSample(dist.Normal(0.0, 1.0).expand([3]).to_event(1))

    def forward(self, x, y=None):
        logits = self.out(self.norm(self.hidden(x)))
        with pyro.plate("data", len(x)):
            pyro.sample("obs", dist.Categorical(logits=logits), obs=y)


def test_two_of_the_users_own_pyro_modules_both_train():
    x, y = classes()
    for _ in range(2):
        model = OwnNetwork()
        guide = EnsemblePatchGuide(model)
        guide(x)
        assert model.training and model.norm.num_batches_tracked == 0
        assert "posterior" in guide.summary()  # Only its output layer is sampled.
        start = model.hidden.weight.clone()
        fit(model, guide, (x, y), epochs=100, lr=0.05)
        assert not torch.equal(start, model.hidden.weight)
        assert (predict(model, guide, x).mean.argmax(1) == y).float().mean() > 0.9


def test_awkward_site_names():
    names = ["type.weight", "a.train.weight", "a", "a.b", "a:b", "forward", "x/y", "weights"]

    def model():
        for i, name in enumerate(names):
            pyro.sample(name, dist.Normal(float(i), 0.01))

    guide, fresh = EnsemblePatchGuide(model), EnsemblePatchGuide(model)
    guide()
    fresh.load_state_dict(guide.state_dict())
    assert [round(v.item()) for v in fresh().values()] == list(range(8))


def test_first_call_under_inference_mode_or_without_targets():
    x, y = line()
    guide = EnsemblePatchGuide(linear_model)
    with torch.inference_mode():
        guide(x)
    start = guide.components()["w"].clone()
    train(linear_model, guide, x, y)
    assert list(guide.median()) == ["w"] and not torch.equal(start, guide.components()["w"])

    def other(x, y=None):
        pyro.sample("target", dist.Normal(pyro.sample("m", dist.Normal(0.0, 1.0)), 1), obs=y)

    with pytest.raises(ValueError, match="'target' could be a latent or missing data"):
        EnsemblePatchGuide(other)(x)


def test_starting_values():
    x, y = line()
    given = torch.tensor([1.0, 2.0, 3.0])
    guide = EnsemblePatchGuide(linear_model, init_loc_fn=init_to_value(values={"w": given}))
    torch.testing.assert_close(guide.mean(x, y)["w"], given)
    train(linear_model, guide, x, y)
    assert given.tolist() == [1, 2, 3]
    guide = EnsemblePatchGuide(linear_model, 300, init_loc_fn=init_to_sample, init_spread=0)
    assert guide.variance(x, y)["w"].mean().item() == pytest.approx(1, abs=0.15)
    with pytest.raises(ValueError, match=r"shape \(2,\) for the site 'w'"):
        EnsemblePatchGuide(linear_model, init_loc_fn=init_to_value(values={"w": given[:2]}))(x, y)
    with pytest.raises(ValueError, match="Did you mean 'w'"):
        EnsemblePatchGuide(linear_model, init_loc_fn=init_to_value(values={"ww": given}))(x, y)


def test_it_starts_around_the_networks_weights_and_separates_a_zero_head():
    net = small_net()
    nn.init.zeros_(net[3].weight)
    guide = EnsemblePatchGuide(lift(net, "categorical", num_data=9, sites="all"))
    start = dict(net.named_parameters()) | {"3._in_gain": torch.zeros(6)}
    torch.testing.assert_close(guide.mean(), start)
    assert list(guide.components()) == ["1.weight", "1.bias", "3.weight", "3.bias", "3._in_gain"]
    assert guide.variance()["3._in_gain"].min() > 1e-3 > guide.variance()["3.weight"].max()
    free = EnsemblePatchGuide(guide.model, gains=None).variance()
    assert free["3.weight"].mean() > 1e-5 > free["0.weight"].max()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))]
)
def test_copies_are_whole_and_independent(duplicate):
    x, y = classes()
    model, guide = classifier()
    train(model, guide, x, y)
    twin = duplicate((model, guide))
    kept = state_of(model, guide)
    assert guide.model is model and twin[1].model is twin[0]
    assert_same(state_of(*twin), kept)
    train(*twin, x, y)
    assert_same(state_of(model, guide), kept)
    assert not torch.equal(twin[0].net[0].weight, model.net[0].weight)
    assert not torch.equal(twin[1].components()["1.bias"], guide.components()["1.bias"])


def test_a_pickled_guide_holds_no_data():
    sizes = []
    for rows in (20, 20_000):
        guide = EnsemblePatchGuide(lambda x, y: linear_model(x, y))
        train(guide.model, guide, *line(rows))
        sizes.append(len(pickle.dumps(guide)))
    assert sizes[1] < sizes[0] + 100
    assert_same(pickle.loads(pickle.dumps(guide)).median(), guide.median())


def test_summary():
    text = str(free_classifier(num_components=4)[1])
    for fact in (
        "4 sites, 33 scalars, for 63 weights",
        "3.weight",
        "overhead: 99 (157.14%)",
        "λ: 0.125",
        "4^2 = 16",
    ):
        assert fact in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_components": 0}, "at least 1"),
        ({"num_components": 2.5}, "whole number"),
        ({"sigma": -1}, "not negative"),
        ({"sigma": float("nan")}, "finite"),
        ({"weights": [0.5, 0.5]}, "one weight for each"),
        ({"weights": [1, 1, 1, 1, 1]}, "sum to 5"),
        ({"weights": [2, -1, 0, 0, 0]}, "not be negative"),
        ({"coupling": "layers"}, "coupling must be one of"),
        ({"sites": "3.wieght"}, "Did you mean '3.weight'"),
        ({"density": "mixture", "sigma": 0}, "sigma above 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        classifier(**options)


def test_bad_models():
    with pytest.raises(ValueError, match="'k' is discrete"):
        EnsemblePatchGuide(lambda: pyro.sample("k", dist.Bernoulli(0.5)))()
    with pytest.raises(TypeError, match="lift"):
        EnsemblePatchGuide(small_net())
    with pytest.raises(RuntimeError, match="call it once"):
        EnsemblePatchGuide(linear_model).median()
    big = lift(nn.Linear(2000, 2000), "categorical", num_data=5)
    with pytest.raises(MemoryError, match=r"GiB.*Lower num_components"):
        EnsemblePatchGuide(big, 10**12)
