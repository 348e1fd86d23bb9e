import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, export, lift, load, predict, save
from pyro_empatch.deployment import one_pass

from ..scenarios import (
    assert_same,
    classes,
    fit,
    line,
    network_with,
    plain_fit,
    regressor,
    small_net,
    state_of,
)
from .networks import pair


def noisy_classes(rows):
    x, y = classes(rows)
    return x, y.where(torch.rand(rows) < 0.8, torch.randint(3, (rows,)))


def test_it_is_the_mean_network_at_the_likeliest_temperature(tmp_path):
    model, guide = pair(small_net(nn.LayerNorm))
    fit(model, guide, noisy_classes(100), epochs=40)
    before, (x, y) = state_of(model, guide), noisy_classes(2000)
    single = one_pass(model, guide, (x, y))
    assert_same(state_of(model, guide), before)

    means = {name: copies.mean(0) for name, copies in guide.components().items()}
    means["3.weight"] = means["3.weight"] * (1 + means.pop("3._in_gain"))
    logits = network_with(model.net, means)(x).detach()
    best = minimize_scalar(
        lambda t: float(nn.functional.cross_entropy(logits / t, y)), bounds=(0.1, 9)
    )
    prediction = predict(*single, x)
    torch.testing.assert_close(prediction.mean, (logits / best.x).softmax(1), rtol=0, atol=5e-3)
    assert prediction.num_draws == 1
    torch.testing.assert_close(export(*single)(x)[0], prediction.mean)

    save(tmp_path / "fit", *single)
    fresh = lift(small_net(nn.LayerNorm), "categorical", num_data=100)
    load(tmp_path / "fit", fresh, point := EnsemblePatchGuide.map(fresh))
    assert_same(predict(fresh, point, x).mean, prediction.mean)


def test_wrong_statistics_are_measured_again():
    model, guide = pair(small_net(), gains=None)
    plain_fit(model, guide, noisy_classes(100), epochs=40)
    data = noisy_classes(1024)
    right = evaluate(*one_pass(model, guide, data), data)["nll"]
    model.net[1].running_mean += 3
    single = one_pass(model, guide, data)
    inputs = single[0].net[0](data[0]).detach()
    torch.testing.assert_close(single[0].net[1].running_mean, inputs.mean(0))
    assert evaluate(*single, data)["nll"] < right + 0.03


def test_the_noise_takes_in_the_disagreement():
    model, guide = regressor(rows=200)
    fit(model, guide, line(200), epochs=20)
    x, y = line(2000)
    prediction = predict(*one_pass(model, guide, (x, y)), x)
    squares = (prediction.mean - y).square() / prediction.uncertainty
    assert float(squares.mean()) == pytest.approx(1, 0.02)


def test_a_mean_network_that_predicts_badly_is_refused():
    model, x = (
        lift(small_net(nn.LayerNorm), "categorical", num_data=40, sites="all"),
        torch.randn(200, 4),
    )
    guide = EnsemblePatchGuide(model, 2, sites="all", coupling="joint", init_spread=0)
    for name in ("0.weight", "0.bias", "3.weight"):  # The same function twice, whose mean is flat.
        guide.components()[name].data[1] *= -1
    labels = predict(model, guide, x).mean.argmax(1)
    with pytest.raises(ValueError, match="sample_network"):
        one_pass(model, guide, (x, labels))


@pytest.mark.filterwarnings("ignore")
def test_a_network_that_keeps_computed_weights_is_copied():
    net = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 6)), nn.Tanh(), nn.Linear(6, 3))
    model, data = lift(net, "categorical", num_data=40), classes()
    fit(model, guide := EnsemblePatchGuide(model), data, epochs=30, holdout=None)
    probabilities = predict(*one_pass(model, guide, data), data[0]).mean
    assert torch.equal(probabilities.argmax(1), net(data[0]).argmax(1))
