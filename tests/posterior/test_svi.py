"""Under stock SVI the guide goes wherever the user's own objective leads."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, RenyiELBO, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from pyro.optim import ClippedAdam
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save, to_arviz

from ..scenarios import exact_posterior, fit, line, linear_model, posterior


def train(model, guide, arguments, steps=300):
    svi = SVI(model, guide, ClippedAdam({"lr": 0.05, "lrd": 0.1 ** (1 / steps)}), Trace_ELBO())
    for _ in range(steps):
        svi.step(*arguments())


def assert_is_exact(guide, x, y, within=0.1):
    mean, covariance = exact_posterior(x, y)
    deviations = covariance.diag().sqrt()
    assert ((guide.mean()["w"] - mean) / deviations).abs().max() < within
    assert (guide.variance()["w"].sqrt() / deviations).log().abs().max() < within


@pytest.mark.parametrize("start", ["few rows", "far off", "scaled"])
def test_the_first_call_is_only_a_start(start):
    (x, y), scale = line(100), 0.01 if start == "scaled" else 1.0
    guide = EnsemblePatchGuide(model := poutine.scale(linear_model, scale=scale))
    guide(*{"few rows": (x[:2], y[:2]), "far off": (x, y + 90 * x[:, 0])}.get(start, (x, y)))
    train(model, poutine.scale(guide, scale=scale), lambda: (x, y))
    assert_is_exact(guide, x, y)


@pytest.mark.slow
def test_minibatches_give_the_posterior_of_all_the_rows():
    x, y = line(400)

    def model(rows):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("data", 400, subsample=rows):
            pyro.sample("obs", dist.Normal(x[rows] @ w, 0.5), obs=y[rows])

    train(model, guide := EnsemblePatchGuide(model), lambda: [torch.randperm(400)[:40]], 800)
    assert_is_exact(guide, x, y, 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("amortised", [False, True])
def test_it_serves_the_global_latents_beside_another_guide(amortised):
    y = 2 + 2**0.5 * torch.randn(50)

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 30.0))
        with pyro.plate("rows", 50):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)

    def encoder():
        line = pyro.param("line", torch.zeros(2))
        with pyro.plate("rows", 50):
            pyro.sample("z", dist.Normal(line[0] + line[1] * y, 0.5**0.5))
        ours()

    ours = EnsemblePatchGuide(
        poutine.block(model, **{"hide": ["z"]} if amortised else {"expose": ["mu"]})
    )
    if not amortised:
        (guide := AutoGuideList(model)).append(ours)
        guide.append(AutoNormal(poutine.block(model, expose=["z"])))
    train(model, encoder if amortised else guide, tuple, 700)
    assert ours.mean()["mu"] == pytest.approx(float(y.mean()), abs=0.1)
    assert ours.variance()["mu"].sqrt() == pytest.approx(50**-0.5, rel=0.2)  # The mean field's.


def test_the_first_call_leaves_the_models_parameters_alone():
    def model(x, y):
        linear_model(x * pyro.param("gain", torch.tensor(3.0)), y)

    SVI(model, EnsemblePatchGuide(model), ClippedAdam({}), Trace_ELBO()).evaluate_loss(*line())
    assert pyro.param("gain") == 3


@pytest.mark.parametrize("elbo", [Trace_ELBO, RenyiELBO])
def test_the_gradient_is_the_elbos_on_average(elbo, double):
    (x, y), guide = line(), EnsemblePatchGuide(linear_model, 1)
    guide(x, y)

    def wider(x, y):
        with poutine.scale(scale=0.5):
            linear_model(x, y)

    # In whitened units the loss is ‖u‖² / 4 − Σ log scale, whose slope in each log scale is −1/2.
    options = {"num_particles": 4000, "vectorize_particles": True, "max_plate_nesting": 1}
    elbo(**options, **{"alpha": 0.999} if elbo is RenyiELBO else {}).loss_and_grads(
        wider, guide, x, y
    )
    assert_close(guide.frame_stretch.grad, torch.full((3,), -0.5), atol=0.05, rtol=0)
    assert_close(guide.frame_shift.grad, torch.zeros(3), atol=0.05, rtol=0)


def test_which_guide_the_plain_constructor_gives():
    data = line()
    fit(linear_model, plain := EnsemblePatchGuide(linear_model), data)
    fit(linear_model, looped := EnsemblePatchGuide(linear_model), data, epochs=20, lr=1e-3)
    assert_is_exact(plain, *data), assert_is_exact(looped, *data)
    (guide := EnsemblePatchGuide(linear_model, coupling="layer"))(*data)
    assert (guide.num_components, guide.sigma) == (5, 1e-6)


@pytest.mark.parametrize("options", [{}, {"sigma": 1e-6}])
@pytest.mark.parametrize("called", [False, True])
def test_a_file_decides_which_it_is(options, called, tmp_path):
    data, guide = line(), EnsemblePatchGuide(linear_model, **options)
    train(linear_model, guide, lambda: data, 5)
    save(tmp_path / "fit", linear_model, guide)
    loaded, filled = (EnsemblePatchGuide(linear_model) for _ in range(2))
    for fresh in (loaded, filled) * called:
        fresh(*data)
    load(tmp_path / "fit", linear_model, loaded)
    filled.load_state_dict(guide.state_dict())
    for twin in (loaded, filled, copy.deepcopy(guide)):
        assert_close(
            predict(linear_model, twin, data[0]).mean, predict(linear_model, guide, data[0]).mean
        )


def test_a_subsampled_model_is_predicted_and_exported_over_all_its_rows():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("data", len(x), subsample_size=7) as rows:
            pyro.sample(
                "obs", dist.Normal((x[rows] * w).sum(-1), 0.5), obs=None if y is None else y[rows]
            )

    (x, y), guide = line(), posterior(model, *line())
    assert_close(predict(model, guide, x).mean, predict(linear_model, guide, x).mean)
    assert evaluate(model, guide, (x, y)) == evaluate(linear_model, guide, (x, y))
    assert to_arviz(model, guide, x, y, num_samples=3).log_likelihood["obs"].shape == (1, 3, 40)


def test_a_new_group_comes_from_its_prior():
    def model(group, y=None, count=None):
        with pyro.plate("groups", count or int(group.max()) + 1):
            level = pyro.sample("level", dist.Normal(1.0, 2.0))
        with pyro.plate("rows", len(group)):
            pyro.sample("obs", dist.Normal(level[group], 1.0), obs=y)

    group = torch.arange(200) % 2
    guide = posterior(model, group, 5.0 * group)
    prediction = predict(model, guide, torch.tensor([1, 2]), num_samples=1000)
    assert_close(
        (prediction.mean, prediction.uncertainty),
        (torch.tensor([5.0, 1]), torch.tensor([1.0, 5])),
        atol=0.2,
        rtol=0.1,
    )
    assert predict(model, guide, torch.tensor([0]), num_samples=9).mean.abs() < 0.2
    with pytest.raises(ValueError, match=r"new group.*'level'"):
        predict(model, guide, (torch.tensor([2]), None, 2))


def test_too_many_latents_or_components_are_refused_at_once():
    with pytest.raises(ValueError, match="at most 100,000"):
        posterior(lambda: pyro.sample("z", dist.Normal(0.0, 1.0).expand([10**6]).to_event(1)))
    with pytest.raises(ValueError, match="at most 512"):
        EnsemblePatchGuide.posterior(linear_model, 640)


def test_an_optimiser_that_is_made_before_the_first_call_holds_the_coordinates():
    model = lift(nn.Linear(3, 1), "normal", num_data=40)
    guide = EnsemblePatchGuide.posterior(model)
    before = set(guide.parameters())
    guide(*line())
    assert set(guide.parameters()) == before and guide.frame_shear in before


@pytest.mark.slow
def test_groups_that_the_first_minibatch_lacks_get_their_posterior_too():
    group = torch.arange(240) // 40
    y = torch.linspace(-2, 2, 6)[group] + torch.randn(240)

    def model(rows):
        with pyro.plate("groups", 6):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 240, subsample=rows):
            pyro.sample("obs", dist.Normal(level[group[rows]], 1.0), obs=y[rows])

    (guide := EnsemblePatchGuide.posterior(model))(torch.arange(60))
    train(model, guide, lambda: [torch.randperm(240)[:60]], 1000)
    deviation = torch.full((6,), 41**-0.5)
    assert ((guide.mean()["level"] - y.view(6, 40).sum(1) / 41).abs() < 0.5 * deviation).all()
    assert_close(guide.variance()["level"].sqrt(), deviation, rtol=0.25, atol=0)
