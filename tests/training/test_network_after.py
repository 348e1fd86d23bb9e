"""What ``fit`` leaves in the user's own network."""

import copy

import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.network import init_to_network

from ..scenarios import assert_same, classes, fit, small_net

GUIDES = {
    "default": EnsemblePatchGuide,
    "both gains": lambda model: EnsemblePatchGuide(model, gains="both", weights=[0.4] + [0.15] * 4),
    "no gains": lambda model: EnsemblePatchGuide(model, gains=None),
    "AutoNormal": lambda model: AutoNormal(model, init_loc_fn=init_to_network, init_scale=0.01),
}


def trained():
    (x, y), net = classes(), small_net()
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net


@pytest.mark.parametrize("kind", GUIDES)
def test_the_network_is_the_fitted_mean_after_each_of_two_fits(kind):
    (x, y), model = classes(), lift(net := small_net(), "categorical", num_data=40)
    guide = GUIDES[kind](model)
    for _ in range(2):
        fit(model, guide, (x, y), epochs=25, lr=0.05)
        means = guide.median() if kind == "AutoNormal" else guide.mean()
        expected = predict(model, {name: mean[None] for name, mean in means.items()}, x).mean
        assert not net.training
        assert_close((net(x) / model.likelihood.temperature).softmax(1), expected)
        assert (net(x).argmax(1) == y).float().mean() > 0.8


def test_a_frozen_network_stays_exactly_as_it_was():
    net, (x, y) = trained().requires_grad_(False), classes()
    before = copy.deepcopy(net.state_dict())
    for options in ({}, {"coupling": "joint", "per_example": False}):
        model = lift(net, "categorical", num_data=40)
        history = fit(model, EnsemblePatchGuide(model, **options), (2 * x + 2, y), epochs=30)
        assert history.nll[-1] < history.nll[0]
        assert_same(net.state_dict(), before)


def test_a_frozen_backbone_stays_and_a_norm_after_a_layer_that_trains_does_not():
    net = nn.Sequential(*trained()[:3], nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    net[:3].requires_grad_(False), net[4].requires_grad_(False)
    before = copy.deepcopy(net.state_dict())
    model = lift(net, "categorical", num_data=40)
    fit(model, EnsemblePatchGuide(model), classes(), epochs=3)
    moved = {name for name, own in net.state_dict().items() if not torch.equal(own, before[name])}
    assert {name[0] for name in moved} == set("345") and "4.weight" not in moved


def centre_of(model, site):
    return poutine.trace(model).get_trace(None).nodes[site]["fn"].mean


@pytest.mark.parametrize("patch_only", [False, True])
def test_a_centred_prior_keeps_its_centre_through_fits_and_files(patch_only, tmp_path):
    net, (x, y) = trained(), classes()
    net[0].requires_grad_(False)
    fresh, start = lift(copy.deepcopy(net), "categorical", num_data=40), net[3].weight.clone()
    guide = EnsemblePatchGuide(model := lift(net, "categorical", num_data=40))
    for _ in range(2):
        fit(model, guide, (x, (y + 1) % 3), epochs=5)
        assert_same(centre_of(model, "3.weight"), start.detach())
    assert not torch.equal(net[3].weight, start)
    save(tmp_path / "fit", model, guide, patch_only=patch_only)
    load(tmp_path / "fit", fresh, loaded := EnsemblePatchGuide(fresh))
    assert_same(centre_of(fresh, "3.weight"), start.detach())
    assert_same(predict(fresh, loaded, x).mean, predict(model, guide, x).mean)
    assert_same(fresh.net.eval()(x), net(x))


def test_pyros_predictive_uses_the_running_statistics_after_fit():
    (x, y), model = classes(), lift(small_net(), "categorical", num_data=40)
    fit(model, guide := EnsemblePatchGuide(model), (x, y), epochs=40, lr=0.05, holdout=None)
    alike = x[y == 0]  # Their own statistics would spread them over all the classes.
    labels = Predictive(model, guide=guide, num_samples=60)(alike)["obs"]
    expected = predict(model, guide, alike).mean[:, 0].mean().item()
    assert expected > 0.7
    assert (labels == 0).float().mean().item() == pytest.approx(expected, abs=0.05)
