"""Calibration, ensembles and stacking."""

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save, to_arviz
from pyro_empatch.guide import gather
from pyro_empatch.prediction import calibrate, stack
from pyro_empatch.prediction.stacking import stacking_weights
from pyro_empatch.training import Snapshots

from ..scenarios import (
    classes,
    classifier,
    fit,
    free_classifier,
    line,
    linear_model,
    regressor,
)


@pytest.mark.parametrize("likelihood", ["normal", "heteroscedastic"])
def test_noise_scale_from_held_out_rows_has_its_closed_form(likelihood):
    x, y = line()
    model, guide = regressor(likelihood, num_components=1, gains=None)
    before = predict(model, guide, x)
    expected = ((y - before.mean).square() / before.noise).mean().sqrt().item()
    assert calibrate(model, guide, (x, y)) == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(
        predict(model, guide, x).noise, before.noise * expected**2, rtol=3e-3, atol=0
    )
    fit(model, guide, (x, y), epochs=1)
    assert model.likelihood.temperature == 1


def test_noise_scale_can_aim_at_coverage_instead():
    x, y = line(200)
    y[:5] += 40
    model, guide = regressor(coupling="joint")
    calibrate(model, guide, (x, y))
    assert evaluate(model, guide, (x, y))["coverage"] > 0.97
    calibrate(model, guide, (x, y), coverage=0.9)
    assert evaluate(model, guide, (x, y))["coverage"] == pytest.approx(0.9, abs=0.006)


def test_temperature_recovers_the_one_that_made_the_labels():
    x, net = 5 * torch.randn(8000, 4), nn.Linear(4, 3)
    y = torch.distributions.Categorical(logits=net(x) / 2.5).sample()
    model = lift(net, "categorical", num_data=9)
    assert calibrate(model, EnsemblePatchGuide.map(model), (x, y)) == pytest.approx(2.5, rel=0.06)


def test_an_ensemble_predicts_with_each_members_own_backbone(tmp_path):
    x, y = classes()
    pairs = [free_classifier(coupling="joint") for _ in range(2)]
    for pair in pairs:
        fit(*pair, (x, y), epochs=3)
    model, ensemble = pairs[0][0], gather([guide for _, guide in pairs], weights=[0.25, 0.75])
    first, second = (predict(*pair, x).mean for pair in pairs)
    expected = 0.25 * first + 0.75 * second
    torch.testing.assert_close(predict(model, ensemble, x).mean, expected)
    data = to_arviz(model, ensemble, x, y, num_samples=8, log_likelihood=False)
    assert data.sample_stats["component"].values.sum() == 6
    save(tmp_path / "fit", model, ensemble)
    load(tmp_path / "fit", model, fresh := gather([classifier(), classifier()]))
    nll = -expected[range(40), y].log().mean().item()
    assert evaluate(model, fresh, (x, y))["nll"] == pytest.approx(nll, rel=1e-5)


def test_snapshots_of_sgd():
    x, y = line()
    guide, snapshots, seen = EnsemblePatchGuide.map(linear_model), Snapshots(2, after=3), []

    def watch(epoch):
        seen.append(epoch.guide.median()["w"])

    options = {"optimizer": lambda params: torch.optim.SGD(params, 0.05), "batch_size": 8}
    history = fit(
        linear_model,
        guide,
        (x, y),
        epochs=9,
        scheduler=None,
        callbacks=[snapshots, watch],
        **options,
    )
    assert set(history.lr) == {0.05}
    prediction, expected = (
        predict(linear_model, gather(snapshots.fits), x),
        torch.stack(seen[4::2]) @ x.T,
    )
    torch.testing.assert_close(prediction.mean, expected.mean(0))
    torch.testing.assert_close(prediction.disagreement, expected.var(0, correction=0))


def test_stacking_weights_reach_the_optimum():
    log_probs = torch.randn(4, 60, dtype=torch.float64) + torch.tensor([0, 0.3, 0.2, -3])[:, None]
    best = optimize.minimize(
        lambda w: -np.log(w @ log_probs.exp().numpy()).mean(),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(stacking_weights(log_probs), best.x, atol=1e-3)


def test_stacking_recovers_the_shares_of_components_and_of_fits():
    x, slopes = torch.randn(2000, 1), torch.tensor([[3.0], [-3.0], [30.0]])
    y = torch.where(torch.arange(2000) < 1400, 3, -3) * x[:, 0] + 0.5 * torch.randn(2000)
    guides = [EnsemblePatchGuide(linear_model, count, coupling="joint") for count in (3, 1, 1)]
    for guide, means in zip(guides, (slopes, slopes[:1], slopes[1:2]), strict=True):
        guide(x, y)
        guide.components()["w"].data = means
    assert stack(linear_model, guides[0], (x, y)).weights.tolist() == pytest.approx(
        [0.7, 0.3, 0], abs=0.02
    )
    assert guides[0].weights.tolist() == pytest.approx([1 / 3] * 3)
    stacked = stack(linear_model, gather(guides[1:]), (x, y))
    assert stacked.weights.tolist() == pytest.approx([0.7, 0.3], abs=0.02)
    with pytest.raises(ValueError, match="coupling='joint'"):
        stack(*free_classifier(), classes())
