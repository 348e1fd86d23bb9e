"""Hand-written models: their parameters, masks, plates and enumerated sites."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import ReweightedWakeSleep
from pyro.infer.autoguide import AutoNormal, init_to_value
from pyro.infer.reparam import LocScaleReparam
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, load, predict, save

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    exact_posterior,
    fit,
    line,
    linear_model,
)


def point(model, *data, epochs=200, **options):
    fit(model, guide := EnsemblePatchGuide.map(model), data, epochs=epochs, lr=0.1, **options)
    return guide


def test_a_guide_knows_its_model_but_accepts_a_copy():
    (model, guide), (x, _) = classifier(), classes()
    assert_same(predict(copy.deepcopy(model), guide, x).mean, predict(model, guide, x).mean)
    with pytest.warns(UserWarning, match="built for another model"):
        predict(classifier()[0], guide, x)


def with_level(x, y=None):
    level, slope = pyro.param("level", torch.zeros(())), pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(level + slope * x, 0.5), obs=y)


@pytest.mark.parametrize("clear", [False, True])
def test_two_fits_keep_their_own_params(clear, tmp_path):
    x, guides = torch.linspace(-2, 2, 9), []
    for level in (3, -3):
        guides.append(point(with_level, x, x + level, epochs=400))
        if clear:
            pyro.clear_param_store()
    save(tmp_path / "fit", with_level, guides[0])
    load(tmp_path / "fit", with_level, loaded := EnsemblePatchGuide.map(with_level))
    levels = [predict(with_level, guide, torch.zeros(1)).mean.item() for guide in (loaded, *guides)]
    assert levels == pytest.approx([3, 3, -3], abs=0.02)


def test_a_layer_that_nobody_trains_is_named():
    layer = nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r"Linear.*not trained"):
        point(lambda x, y: linear_model(layer(x), y), *line(), epochs=1)


def test_marked_sites_are_enumerated():
    def mixture(y):
        means = pyro.sample("means", dist.Normal(0.0, 99.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
            pyro.sample("obs", dist.Normal(means[z], 1.0), obs=y)

    start = init_to_value(values={"means": torch.tensor([-1.0, 1.0])})
    guide = EnsemblePatchGuide.map(mixture, init_loc_fn=start)
    fit(mixture, guide, (torch.tensor([-3.0, 3.0]).repeat(10),), epochs=50, lr=0.2, batch_size=10)
    assert guide.median()["means"].tolist() == pytest.approx([-3, 3], abs=0.05)


@pytest.mark.parametrize("own_mask", [False, True])
def test_masked_rows_may_be_nan_and_stay_out_of_the_scores(own_mask):
    def model(y):
        rows = dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0).expand([len(y)])
        with pyro.plate("rows", len(y)), poutine.mask(mask=True if own_mask else ~y.isnan()):
            pyro.sample("obs", rows.mask(~y.isnan()) if own_mask else rows, obs=y)

    y = torch.tensor([2, 2, torch.nan, 2])
    guide = point(model, y)
    assert guide.median()["mean"].item() == pytest.approx(1.5, abs=0.01)
    assert evaluate(model, guide, (y,))["rmse"] == pytest.approx(0.5, abs=0.01)


def test_a_nan_that_the_model_does_not_mask_is_located():
    x, y = line()
    y[7] = torch.nan
    with pytest.raises(ValueError, match=r"NaN.*\(7,\)"):
        point(linear_model, x, y)


def test_a_plates_own_subsample_keeps_latents_with_their_rows():
    def model(rows, y):
        with pyro.plate("rows", 6, subsample=rows):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    data = torch.arange(6), torch.linspace(-4, 4, 6)
    assert_close(
        point(model, *data, epochs=60, batch_size=2).median()["z"], data[1] / 2, atol=0.05, rtol=0
    )
    with pytest.raises(ValueError, match="create_plates"):
        fit(model, AutoNormal(model), data, epochs=1, batch_size=2)


def test_training_rows_latents_are_not_passed_off_as_new_rows():
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(x, 1.0)), 1.0), obs=y)

    x = torch.randn(8)
    guide = point(model, x, x + 2)
    assert_close(predict(model, guide, x).mean, x + 1, atol=0.01, rtol=0)
    for new in (x + 5, x[:3]):
        prediction = predict(model, guide, new, num_samples=200)
        assert_close(
            (prediction.mean, prediction.uncertainty), (new, 0 * new + 2), atol=0.35, rtol=0
        )
    with pytest.raises(ValueError, match="'z' has a value for each"):
        predict(model, guide, x, batch_size=4)


def doubling(x, y=None):
    noise, slope = (
        pyro.sample("noise", dist.LogNormal(0.0, 1.0)),
        pyro.sample("slope", dist.Normal(0.0, 1.0)),
    )
    mean = pyro.deterministic("mean", slope * x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def test_stored_samples_are_checked_and_deterministic_sites_are_computed_again():
    x, samples = torch.arange(3.0), {"slope": torch.full((4,), 2.0), "mean": torch.zeros(4, 3)}
    fixed = poutine.condition(doubling, {"noise": torch.tensor(0.5)})
    assert_close(predict(fixed, samples, x).mean, 2 * x)
    with pytest.raises(ValueError, match="Did you mean 'slope'"):
        predict(fixed, {"slop": samples["slope"]}, x)
    with pytest.raises(ValueError, match="chains joined"):
        predict(fixed, {"slope": torch.ones(2, 3)}, x)
    with pytest.warns(UserWarning, match="lack 'noise'"):
        predict(doubling, samples, x, site="y")


def test_a_support_that_depends_on_a_latent_is_named():
    def model():
        pyro.sample("inner", dist.Uniform(0.0, 9 + pyro.sample("bound", dist.LogNormal(0.0, 0.1))))

    with pytest.raises(ValueError, match="'inner' depends on another latent"):
        point(model, epochs=1)


def test_wake_sleep_is_refused():
    loss = ReweightedWakeSleep(2, vectorize_particles=False)
    with pytest.raises(ValueError, match="ReweightedWakeSleep"):
        loss.loss_and_grads(linear_model, EnsemblePatchGuide(linear_model, sigma=0.1), *line())


def test_a_reparameterised_latent_is_not_taken_for_the_observed_site():
    (x, y), model = line(), poutine.reparam(linear_model, {"w": LocScaleReparam(0.0)})
    prediction = predict(model, point(model, x, y), x[:5])
    assert_close(prediction.mean, x[:5] @ exact_posterior(x, y)[0], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"coupling": "joint"}, {"num_components": 1, "sigma": 0}], ids=str
)
def test_a_vague_gamma_prior_gives_a_start_from_which_the_fit_converges(options):
    def model(y):
        precision = pyro.sample("precision", dist.Gamma(1e-3, 1e-3))
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", dist.Normal(0.0, precision**-0.5), obs=y)

    y, guide = torch.tensor([-0.5, 0.5]).repeat(50), EnsemblePatchGuide(model, **options)
    fit(model, guide, (y,), epochs=200, lr=0.1)
    assert guide.median()["precision"].item() == pytest.approx(4, rel=0.05)
