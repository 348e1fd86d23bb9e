"""The approximation is a value: measuring again replaces it, and training outdates it."""

import dataclasses

import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch import nn

from pyro_empatch import EnsemblePatchGuide, export, lift, load, predict, save
from pyro_empatch.prediction import calibrate, sample_outputs
from pyro_empatch.training import measure_doubt

from ..scenarios import assert_same, fit, retrofit, trained, two_clusters


def network():
    return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))


def fitted(sites="patch", **options):
    model, rows, held = (
        lift(network(), "normal", num_data=200, sites=sites),
        *map(two_clusters, (200, 100)),
    )
    fit(model, guide := EnsemblePatchGuide(model), rows, epochs=20, holdout=held, **options)
    return (model, guide), rows, held


def bands(pair, x):
    prediction = predict(*pair, x)
    return prediction.noise, prediction.disagreement, prediction.unfamiliarity


@pytest.mark.parametrize("has_holdout", [False, True])
def test_measuring_again_gives_the_same(has_holdout):
    pair, rows, held = fitted()
    temperature, results = pair[0].likelihood.temperature.clone(), []
    for _ in range(3):
        measure_doubt(*pair, rows, held if has_holdout else None)
        results.append(bands(pair, held[0]))
    assert_same(results[1:], results[:-1])
    assert_same(pair[0].likelihood.temperature, temperature)


def test_it_cannot_be_changed_in_place():
    (model, _), *_ = fitted()
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.posthoc.heads["obs"].scale = 2.0


def test_without_it_the_noise_is_the_calibrated_one():
    torch.manual_seed(1)
    plain, _, (x, _) = fitted(doubt=False)
    torch.manual_seed(1)
    pair, *_ = fitted()
    assert (predict(*pair, x).noise < predict(*plain, x).noise).all()
    pair[0].posthoc = None
    assert_same(predict(*pair, x).uncertainty, predict(*plain, x).uncertainty)


@pytest.mark.parametrize("sites", ["patch", "all"])
@pytest.mark.parametrize("reloaded", [False, True])
def test_further_steps_outdate_it_wherever_the_weights_are(sites, reloaded, tmp_path):
    (model, guide), (x, y), _ = fitted(sites)
    if reloaded:
        save(tmp_path / "fit", model, guide)
        guide = EnsemblePatchGuide(model := lift(network(), "normal", num_data=200, sites=sites))
        load(tmp_path / "fit", model, guide)
    assert predict(model, guide, x + 6).unfamiliarity.min() > 0.95
    SVI(model.train(), guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO()).step(x + 6, y)
    with pytest.raises(ValueError, match="measure_doubt"):
        _ = predict(model, guide, x + 6).unfamiliarity


def test_another_guide_on_the_network_does_not_get_it():
    (model, _), (x, _), _ = fitted()
    with pytest.raises(ValueError, match="measure_doubt"):
        _ = predict(model, EnsemblePatchGuide(model), x).unfamiliarity


@pytest.mark.parametrize("sites", ["all", "output"])
@pytest.mark.parametrize(
    "use",
    [
        predict,
        sample_outputs,
        lambda model, guide, _: export(model, guide),
        lambda model, guide, x: Predictive(model, guide=guide, num_samples=2)(x),
    ],
)
def test_a_retrofit_whose_network_trains_on_is_refused(sites, use):
    net = trained(network(), *(rows := two_clusters(100)), 30, "normal")
    pair = retrofit(net, "normal", rows, sites=sites)
    use(*pair, rows[0])
    trained(net, *rows, 1, "normal")
    with pytest.raises(ValueError, match="changed since retrofit"):
        use(*pair, rows[0])


def rare(rows):
    x = torch.randn(rows, 20)
    return x, (torch.rand(rows) < torch.sigmoid(x[:, 0] - 3)).long()


def test_calibrating_afterwards_moves_no_unfamiliarity():
    model = lift(
        nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 2)), "categorical", num_data=600
    )
    fit(model, guide := EnsemblePatchGuide(model), rare(600), epochs=20, holdout=rare(300))
    before, offset = predict(model, guide, x := rare(50)[0]).unfamiliarity, model.likelihood.offset
    calibrate(model, guide, rare(500))
    assert not torch.allclose(model.likelihood.offset, offset, atol=0.01)
    torch.testing.assert_close(predict(model, guide, x).unfamiliarity, before, atol=1e-3, rtol=0)
