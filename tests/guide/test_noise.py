"""The input gains' σ and offsets, against the ELBO's closed form."""

import math

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.prediction import sample_outputs
from pyro_empatch.training import DirectLoss

from ..scenarios import classes, classifier, fit, line, small_net

WEIGHTS = [0.2, 0.3, 0.5]


def two_layers(**options):
    """The output is linear in the gains, so the expected squared error has a closed form."""
    net = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1, bias=False))
    net[2].weight.data = torch.tensor([[1.0, -0.7]])
    model = lift(net, "normal", num_data=40, prior_scale=0.5)
    return model, EnsemblePatchGuide(model, 3, weights=WEIGHTS, init_spread=0.3, **options)


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("sigma", [None, {"*._in_gain": 0.4}])
def test_the_elbo_and_its_gradient_are_unbiased_at_any_sigma(per_example, sigma, double):
    (x, y), (model, guide) = line(), two_layers(sigma=sigma, per_example=per_example)
    net, p, scale = model.net, guide.weights, guide.sigma
    offsets, weight = guide.get_parameter("[2:_in_gain]"), guide.get_parameter("[2:weight]")
    means, terms = offsets - p @ offsets, net[:2](x) * weight[0, 0]
    errors = (
        (terms @ (1 + means).T - y[:, None]).square() @ p
    ).sum() + scale**2 * terms.square().sum()
    points = (net[0].weight, net[0].bias, model.likelihood.log_scale * 0)
    squares = p @ means.square().sum(1) + sum(t.square().sum() for t in (weight, *points))
    constant = sum(2 * (math.log(0.5 / s) - 0.5 + 2 * s**2) for s in guide.sigmas.values())
    expected = errors / 2 + 20 * math.log(2 * math.pi) + 2 * squares + constant

    learned = [offsets, weight, net[0].weight]
    losses = [Trace_ELBO().differentiable_loss(model, guide, x, y) for _ in range(300)]
    terms_and_gradients = [[loss, *torch.autograd.grad(loss, learned)] for loss in losses]
    estimates = torch.stack(
        [torch.cat([t.detach().flatten() for t in own]) for own in terms_and_gradients]
    )
    truth = torch.cat([t.flatten() for t in (expected, *torch.autograd.grad(expected, learned))])
    assert ((estimates.mean(0) - truth).abs() < 4 * estimates.std(0) / 300**0.5).all()


def test_each_row_has_noise_of_its_own():
    model, guide = two_layers(sigma={"*._in_gain": 0.4})
    x = torch.ones(4000, 3)
    trace = poutine.trace(poutine.replay(model, poutine.trace(guide).get_trace(x))).get_trace(x)
    terms, means = model.net[:2](x[0]) * model.net[2].weight[0], guide.components()["2._in_gain"]
    variance = guide.weights.float() @ (means @ terms).square() + 0.16 * terms.square().sum()
    assert trace.nodes["obs"]["fn"].loc.var().item() == pytest.approx(variance.item(), rel=0.07)


def test_the_default_guides_direct_gradient_is_trace_elbos(double):
    (model, guide), data = classifier(), classes()
    fit(model, guide, data, epochs=5)
    model.train()
    gradients = []
    for loss in (Trace_ELBO()(model, guide), lambda *data: 40 * DirectLoss(model, guide)(*data)):
        torch.manual_seed(1)
        gradients.append(
            torch.autograd.grad(loss(*data), [*guide.parameters(), model.net[0].weight])
        )
    assert_close(*gradients)


def test_predict_draws_with_the_guides_sigma_and_its_noise_cancels_in_the_mean():
    model, guide = two_layers(sigma={"*._in_gain": 0.4})
    guide.get_parameter("[2:_in_gain]").data.zero_()
    x = torch.randn(7, 3)
    terms = (model.net[:2](x) * model.net[2].weight).detach()
    assert_close(predict(model, guide, x, num_samples=5).mean, terms.sum(1))
    for spread in (
        predict(model, guide, x, num_samples=2000).disagreement,
        sample_outputs(model, guide, x, num_samples=2000)[..., 0].var(0),
    ):
        assert_close(spread, 0.16 * terms.square().sum(1), rtol=0.1, atol=0)


def test_sigma_is_no_parameter_and_travels_with_files_and_state_dicts(tmp_path):
    (x, y), (model, guide) = classes(), classifier()
    fit(model, guide, (x, (y + torch.randint(2, (40,))) % 3), epochs=60, lr=0.1)
    assert guide.sigma != classifier()[1].sigma
    assert not any("sigma" in name for name in pyro.get_param_store().keys())  # noqa: SIM118
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", *(from_file := classifier(sigma=0.3)))
    for source, target in zip((model, guide), from_state := classifier(), strict=True):
        target.load_state_dict(source.state_dict())
    for twin in (from_file, from_state):
        assert twin[1].sigmas == guide.sigmas
        assert_close(predict(*twin, x).mean, predict(model, guide, x).mean)


def test_other_weights_leave_the_components_where_they_are():
    guide = classifier(coupling="joint")[1]
    before = guide.components()
    guide.weights = [0.6, 0.1, 0.1, 0.1, 0.1]
    assert_close(guide.components(), before)


def test_each_free_gain_starts_at_shuffled_normal_quantiles_of_its_own_size():
    net = small_net()
    net[1].weight.data = size = torch.tensor([1.0, 2.0, -3.0, 0.1, 0.0, 1.0])
    model = lift(net, "categorical", num_data=9)
    means = EnsemblePatchGuide(model, init_spread=0.2, gains=None).components()
    levels = torch.special.ndtri(torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9]))
    expected = 0.2 * (levels / levels.std(correction=0))[:, None] * size.abs()
    assert_close((means["1.weight"].detach() - size).sort(0).values, expected)
    assert not means["1.bias"].any()


@pytest.mark.parametrize(
    ("sigma", "message"), [({"*._in_gain": 0}, "positive"), ({"gain": 0.1}, "matches nothing")]
)
def test_a_bad_mapping_of_sigmas_is_refused(sigma, message):
    with pytest.raises(ValueError, match=message):
        classifier(sigma=sigma)
