"""Regression targets in their own units."""

import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, export, lift, load, predict, save

from ..scenarios import fit, line, plain_fit


def curve(rows):
    x = torch.randn(rows, 4)
    return x, x[:, 0] + 0.25 * x[:, 1] ** 2 + 0.1 * torch.randn(rows)


def pair(likelihood="normal", outputs=1, **options):
    torch.manual_seed(1)
    layers = nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, outputs * (1 + ("hetero" in likelihood)))
    model = lift(nn.Sequential(*layers), likelihood, num_data=600, **options)
    return model, EnsemblePatchGuide(model)


@pytest.mark.parametrize("likelihood", ["normal", "student_t", "heteroscedastic"])
@pytest.mark.parametrize(("unit", "offset"), [(50_000, 200_000), (1, 25), (1e-4, 0)])
@pytest.mark.slow
def test_they_fit_as_well_as_standard_ones(likelihood, unit, offset, tmp_path):
    (x, y), (new, truth) = curve(600), curve(1000)
    truth, (model, guide) = unit * truth + offset, pair(likelihood)
    fit(model, guide, (x, unit * y + offset), epochs=40)
    scores = evaluate(model, guide, (new, truth))
    assert scores["rmse"] < 0.14 * unit and scores["coverage"] == pytest.approx(0.9, abs=0.08)
    assert (model.net(new)[:, 0] - truth).square().mean().sqrt() < 0.14 * unit
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", *(loaded := pair(likelihood)))
    prediction = predict(model, guide, new)
    assert_close(
        export(*loaded)(new)[:2],
        (prediction.mean, prediction.uncertainty),
        rtol=1e-3,
        atol=1e-3 * unit**2,
    )


@pytest.mark.parametrize("options", [{}, {"prior_centre": "start"}, {"sites": "0.bias"}], ids=str)
def test_a_run_in_other_units_is_the_standard_run(options, double):
    x, y = curve(600)
    y, means = (y - y.mean()) / y.std(correction=0), []
    for unit, offset in ((1, 0), (1024, 5000)):
        model, guide = pair(**options)
        model.likelihood.log_scale.data.fill_(torch.tensor(0.9 * unit).log())
        plain_fit(model, guide, (x, unit * y + offset), epochs=3)
        means.append((predict(model, guide, x).mean - offset) / unit)
    assert_close(*means, atol=1e-4, rtol=0)


def test_each_output_has_its_own_units_and_a_second_fit_goes_on():
    (x, y), units, (model, guide) = curve(600), torch.tensor([1e3, 0.01]), pair(outputs=2)
    y = (y[:, None] + 40) * units
    y[::7, 0] = torch.nan
    for epochs, lr in ((40, 0.01), (1, 1e-4)):
        fit(model, guide, (x, y), epochs=epochs, lr=lr)
        assert ((model.net(x) - y).square().nanmean(0).sqrt() < 0.14 * units).all()


def test_a_frozen_network_in_those_units_gets_a_noise_of_their_size():
    (x, y), (model, guide) = curve(1600), pair()
    y = 5e4 * y + 2e5
    fit(model, guide, (x[:600], y[:600]), epochs=40)
    again = lift(model.net.requires_grad_(False), "normal", num_data=600)
    fit(again, later := EnsemblePatchGuide(again, init_spread=0.02), (x[:600], y[:600]), epochs=10)
    scores = evaluate(again, later, (x[600:], y[600:]))
    assert scores["rmse"] < 7500 and scores["coverage"] == pytest.approx(0.9, abs=0.08)


@pytest.mark.parametrize("scale", [1e4, 1e-4])
@pytest.mark.parametrize("kind", [AutoNormal, EnsemblePatchGuide])
def test_where_no_layer_can_take_the_units_the_likelihood_does(scale, kind, tmp_path):
    def build():
        model = lift(nn.Sequential(nn.Linear(3, 1), nn.Hardtanh(-9, 9)), "normal", num_data=200)
        return model, kind(model)

    (x, y), fitted = line(200, noise=0.1), build()
    plain_fit(*fitted, (x, scale * (y + 20)), epochs=100, lr=0.05)
    mean = predict(*fitted, x).mean
    assert (mean / scale - 20 - y).square().mean().sqrt() < 0.2
    save(tmp_path / "fit", *fitted)
    load(tmp_path / "fit", *(loaded := build()))
    assert_close(export(*loaded)(x)[0], mean, atol=0, rtol=1e-5)
