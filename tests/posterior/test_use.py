"""A posterior guide in files, predictions and ``fit``'s messages."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift, load, predict, save
from pyro_empatch.diagnostics import compare
from pyro_empatch.training import DirectLoss

from ..scenarios import (
    assert_same,
    classes,
    exact_posterior,
    line,
    linear_model,
    posterior,
    seeded_mean,
    small_net,
)
from .test_accuracy import schools


def test_files_state_dicts_and_copies_hold_the_coordinates(tmp_path):
    guide = posterior(schools)
    save(tmp_path / "fit", schools, guide)
    loaded, filled = (EnsemblePatchGuide.posterior(schools) for _ in range(2))
    load(tmp_path / "fit", schools, loaded)
    filled.load_state_dict(guide.state_dict())
    for twin in (loaded, filled, copy.deepcopy(guide), pickle.loads(pickle.dumps(guide))):
        assert_same(twin.quantiles([0.1, 0.9]), guide.quantiles([0.1, 0.9]))
    with pytest.raises(ValueError, match=r"kind = 'EnsemblePatchGuide\.posterior'"):
        load(tmp_path / "fit", schools, EnsemblePatchGuide(schools, 64, sigma=1.0))


def test_a_networks_file(tmp_path):
    x, y = classes()
    first, second = (
        lift(small_net(), "categorical", num_data=40, sites="output") for _ in range(2)
    )
    save(tmp_path / "fit", first, guide := posterior(first, x, y))
    load(tmp_path / "fit", second, fresh := EnsemblePatchGuide.posterior(second))
    assert_same(seeded_mean(second, fresh, x), seeded_mean(first, guide, x))
    with pytest.raises(TypeError, match="Trace_ELBO"):
        DirectLoss(first, guide)


def test_predictions_are_the_exact_posterior_predictive():
    (x, y), (new, target) = line(8), line(30)
    guide = EnsemblePatchGuide.posterior(linear_model)
    fit(linear_model, guide, DataLoader(TensorDataset(x, y), 3, shuffle=True))
    mean, covariance = exact_posterior(x, y)
    exact = dist.Normal(new @ mean, ((new @ covariance * new).sum(1) + 0.25).sqrt())
    upper = predict(linear_model, guide, new).interval(0.9)[1]
    assert ((upper - exact.icdf(torch.tensor(0.95))) / exact.scale).abs().mean() < 0.06
    table = compare({"ours": guide}, (new, target), num_samples=1000)
    assert table.loc["ours", "elpd"] == pytest.approx(exact.log_prob(target).sum().item(), abs=0.6)


def test_a_seed_repeats_the_fit():
    states = []
    for _ in range(2):
        pyro.set_rng_seed(3)
        states.append(posterior(linear_model, *line()).state_dict())
    assert_same(*states)


def test_it_says_when_it_has_not_converged_or_been_fitted():
    x, y = line()
    guide = EnsemblePatchGuide.posterior(linear_model)
    with pytest.warns(UserWarning, match="not been fitted"):
        guide.variance(x, y)
    with pytest.warns(UserWarning, match="not converged.*Leave epochs out"):
        assert fit(linear_model, guide, (x / 1e3, y + 1e3), epochs=1).converged is False
    with pytest.warns(UserWarning, match="not converged"):
        predict(linear_model, guide, x, num_samples=3).interval()
    assert "not converged" in guide.summary()


def test_an_improper_posterior_does_not_pass_for_converged():
    with pytest.warns(UserWarning, match="not converged.*proper"):
        posterior(lambda: pyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), ())))


def bounded():
    pyro.sample("inner", dist.Uniform(0.0, pyro.sample("bound", dist.LogNormal(0.0, 1.0))))


def counts(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Exponential(1.0))), obs=y)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (linear_model, line(), {"lr": 0.1, "bootstrap": True}, "takes no bootstrap or lr"),
        (linear_model, line()[:1], {}, r"disagree about the latents \['obs'\].*observations"),
        (linear_model, (line()[0], torch.full((40,), torch.nan)), {}, "'obs' observes NaN"),
        (linear_model, (line()[0], line()[1][:, None]), {}, "count many times"),
        (counts, (torch.tensor([1.0, -2.0]),), {}, "'y' cannot be scored"),
        (lambda: pyro.sample("z", dist.Normal(torch.rand(()), 1.0)), (), {}, "between runs"),
        (bounded, (), {}, "'inner' depends on another latent"),
    ],
)
def test_bad_input_is_named(model, data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(model, EnsemblePatchGuide.posterior(model), data, **options)


def test_other_guides_need_epochs_but_no_data():
    guide = EnsemblePatchGuide.map(model := lambda: pyro.sample("z", dist.Normal(2.0, 0.1)))
    with pytest.raises(TypeError, match="needs epochs"):
        fit(model, guide)
    fit(model, guide, epochs=50, progress=False)
    assert guide.median()["z"].item() == pytest.approx(2, abs=0.01)


def test_a_batch_of_local_latents_cannot_be_fitted_but_svi_still_runs():
    def plate(rows, y):
        return pyro.plate("rows", 6, subsample=rows)

    def model(rows, y):
        with plate(rows, y):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    batch, guide = (
        (torch.arange(3), torch.ones(3)),
        EnsemblePatchGuide.posterior(model, create_plates=plate),
    )
    with pytest.raises(ValueError, match="only some of the rows of 'z'"):
        fit(model, guide, batch)
    assert abs(pyro.infer.Trace_ELBO().loss(model, guide, *batch)) < 100
    with pytest.warns(UserWarning, match="not converged"):
        guide.variance()
    fit(model, guide, (torch.arange(6), torch.ones(6)))
    torch.testing.assert_close(guide.variance()["z"], torch.full((6,), 0.5), atol=1e-3, rtol=0)


def test_a_refused_fit_keeps_the_calibration_and_an_accepted_one_resets_it():
    (x, y), model = classes(), lift(small_net(), "categorical", num_data=40, sites="output")
    model.likelihood.temperature.fill_(2)
    with pytest.raises(ValueError, match="out of range"):
        posterior(model, x, y + 1)
    assert model.likelihood.temperature == 2
    posterior(model, x, y)
    assert model.likelihood.temperature == 1


def test_as_many_new_rows_as_training_rows_get_their_latents_from_the_prior():
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(x + pyro.sample("z", dist.Normal(0.0, 1.0)), 0.3), obs=y)

    x, new = torch.randn(2, 20)
    guide, y = posterior(model, x, x + 3), new + torch.randn(20)
    exact = -dist.Normal(new, 1.09**0.5).log_prob(y).mean().item()
    assert evaluate(model, guide, (new, y))["nll"] == pytest.approx(exact, abs=0.1)


def test_the_default_guide_names_a_layer_that_nobody_trains():
    layer = nn.Linear(3, 3)

    def model(x, y):
        linear_model(layer(x), y)

    with pytest.raises(ValueError, match=r"Linear.*not trained"):
        fit(model, EnsemblePatchGuide(model), line(), epochs=5, lr=0.1, progress=False)


def test_two_posteriors_predict_with_their_own_params():
    def model(x, y=None):
        level = pyro.param("level", torch.zeros(()))
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        pyro.sample("obs", dist.Normal(level + slope * x, 0.5).to_event(1), obs=y)

    x = torch.linspace(-1, 1, 9)
    guides = [posterior(model, x, x + level) for level in (2, -4)]
    levels = [predict(model, guide, torch.zeros(1), num_samples=4).mean.item() for guide in guides]
    assert levels == pytest.approx([2, -4], abs=0.02)


def test_the_default_guide_keeps_batches_of_latents_with_their_rows():
    def model(rows, y):
        with pyro.plate("rows", 6, subsample=rows):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    y, guide = torch.linspace(-4, 4, 6), EnsemblePatchGuide(model)
    fit(model, guide, (torch.arange(6), y), epochs=100, lr=0.05, batch_size=2, progress=False)
    torch.testing.assert_close(guide.mean()["z"], y / 2, atol=0.25, rtol=0)
