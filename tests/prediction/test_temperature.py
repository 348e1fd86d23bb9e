"""The one search, and what every route does for a rare class."""

import numpy as np
import pytest
import torch
from torch import nn

from pyro_empatch import EnsemblePatchGuide, lift, predict
from pyro_empatch.deployment import one_pass
from pyro_empatch.prediction import calibrate
from pyro_empatch.prediction.temperature import LOG_TEMPERATURES, minimise, minimise_tabulated

from ..scenarios import fit, retrofit, trained


def test_the_search_finds_a_minimum_or_stops_at_its_bound():
    def loss(point):
        return (point[0] - 1.5) ** 2 + (point[1] + point[0] - 9) ** 2

    assert minimise(loss, [0, 0], [(-5, 5), (-9, 9)]).tolist() == pytest.approx(
        [1.5, 7.5], abs=1e-2
    )
    assert minimise(loss, [0, 0], [(-5, 1), (-9, 9)]).tolist() == pytest.approx([1, 8], abs=1e-2)


@pytest.mark.parametrize("error", [0.03, 1.3, 40])
@pytest.mark.parametrize("rows", [1, 10**6])
def test_a_tabulated_normal_gives_its_root_mean_square(error, rows):
    nll = rows * (LOG_TEMPERATURES + error**2 / 2 * np.exp(-2 * LOG_TEMPERATURES))
    log_scale, least = minimise_tabulated(LOG_TEMPERATURES, nll)
    assert np.exp(log_scale) == pytest.approx(error, rel=0.02)
    assert least / rows == pytest.approx(np.log(error) + 0.5, abs=0.01)


def rare(rows):
    """One row in fifteen is of the second class."""
    x = torch.randn(rows, 20)
    return x, (torch.rand(rows) < torch.sigmoid(x[:, 0] - 3)).long()


def overfitted(likelihood, route):
    net = nn.Sequential(
        nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1 if likelihood == "bernoulli" else 2)
    )
    (x, y), held = rare(500), rare(2000)
    if route == "retrofit":
        trained(net, x, y.float() if likelihood == "bernoulli" else y, 60, likelihood)
        return retrofit(net, likelihood, (x, y), held, sites="output")
    guide = EnsemblePatchGuide(model := lift(net, likelihood, num_data=500))
    fit(model, guide, (x, y), epochs=30, holdout=None)
    if route == "one_pass":
        return one_pass(model, guide, held)
    batches = list(zip(*(part.split(200) for part in held), strict=True))
    calibrate(model, guide, iter(batches) if route == "stream" else held)
    return model, guide


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
@pytest.mark.parametrize("route", ["calibrate", "stream", "one_pass", "retrofit"])
def test_every_route_keeps_a_rare_class_rate(likelihood, route):
    pair, (x, y) = overfitted(likelihood, route), rare(20_000)
    assert pair[0].likelihood.temperature.log().abs() > 0.25
    rate = predict(*pair, x).mean.reshape(len(x), -1)[:, -1].mean()
    assert float(rate) == pytest.approx(float(y.float().mean()), rel=0.2)


def test_calibrating_twice_on_rare_labels_changes_nothing():
    pair, held = overfitted("categorical", "calibrate"), rare(1000)
    calibrate(*pair, held)
    offset = pair[0].likelihood.offset
    assert calibrate(*pair, held) == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(pair[0].likelihood.offset, offset, atol=0.02, rtol=0.02)
