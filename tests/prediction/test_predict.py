import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import special, stats
from sklearn import metrics
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict
from pyro_empatch.network import init_to_network

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    component,
    fit,
    line,
    linear_model,
    network_with,
    posterior,
    regressor,
    small_net,
    state_of,
)

WEIGHTS = [0.1, 0.3, 0.6]
JOINT = {"num_components": 3, "weights": WEIGHTS, "coupling": "joint", "init_spread": 1}
JOINT |= {"gains": None}


def outputs(model, guide, x):
    nets = [network_with(model.net, component(guide, k)) for k in range(guide.num_components)]
    return torch.stack([net(x) for net in nets]).detach().double().numpy()


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_classes_average_probabilities_in_exactly_k_passes():
    x, y = classes(200)
    model, guide = classifier(**JOINT)
    probabilities = special.softmax(outputs(model, guide, x), -1)
    mean = np.tensordot(WEIGHTS, probabilities, 1)
    calls = count_calls(model.net[0])
    prediction = predict(model, guide, x, num_samples=1000, keep_draws=True)
    assert len(calls) == prediction.num_draws == 3
    np.testing.assert_allclose(prediction.mean, mean, atol=1e-6)
    np.testing.assert_allclose(prediction.log_prob(y), np.log(mean[range(200), y]), atol=1e-5)
    np.testing.assert_allclose(
        prediction.noise, WEIGHTS @ stats.entropy(probabilities, axis=-1), atol=1e-5
    )
    np.testing.assert_allclose(prediction.uncertainty, stats.entropy(mean, axis=-1), atol=1e-5)
    np.testing.assert_allclose(
        prediction.interval(0.9), [probabilities.min(0), probabilities.max(0)], atol=1e-6
    )

    confidence, correct = mean.max(1), mean.argmax(1) == y.numpy()
    gaps = np.bincount((confidence * 15).astype(int), confidence - correct)
    assert evaluate(model, guide, (x, y), batch_size=64) == pytest.approx(
        {
            "nll": metrics.log_loss(y, mean),
            "accuracy": correct.mean(),
            "ece": np.abs(gaps).sum() / 200,
            "brier": np.square(np.asarray(mean) - np.eye(3)[y]).sum(1).mean(),
        },
        abs=1e-5,
    )


def test_bernoulli():
    x, y = classes(50, count=2)
    model = lift(small_net(outputs=1), "bernoulli", num_data=50)
    guide = EnsemblePatchGuide(model, **JOINT)
    mean = WEIGHTS @ special.expit(outputs(model, guide, x)[..., 0])
    np.testing.assert_allclose(predict(model, guide, x).mean, mean, atol=1e-6)
    scores = evaluate(model, guide, (x, y.bool()))
    assert scores["nll"] == pytest.approx(metrics.log_loss(y, mean), abs=1e-5)
    assert scores["brier"] == pytest.approx(metrics.brier_score_loss(y, mean), abs=1e-5)


def test_regression_is_the_mixture_of_the_draws():
    x, y = line(100)
    model, guide = regressor("heteroscedastic", **JOINT)
    loc, raw = outputs(model, guide, x).transpose(2, 0, 1)
    parts = stats.norm(loc, np.logaddexp(0, raw) + 1e-4)
    prediction = predict(model, guide, x, batch_size=32)
    mean, level = WEIGHTS @ loc, WEIGHTS @ parts.cdf(y)
    np.testing.assert_allclose(prediction.mean, mean, atol=1e-5)
    np.testing.assert_allclose(prediction.noise, WEIGHTS @ parts.var(), atol=1e-5)
    np.testing.assert_allclose(prediction.disagreement, WEIGHTS @ (loc - mean) ** 2, atol=1e-5)
    np.testing.assert_allclose(
        prediction.log_prob(y[:, None]), np.log(WEIGHTS @ parts.pdf(y)), atol=1e-4
    )
    np.testing.assert_allclose(prediction.cdf(y), level, atol=1e-5)
    for end, expected in zip(prediction.interval(0.8), (0.1, 0.9), strict=True):
        np.testing.assert_allclose(WEIGHTS @ parts.cdf(end), expected, atol=1e-5)
    scores = evaluate(model, guide, (x, y))
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, mean), rel=1e-5)
    assert scores["coverage"] == pytest.approx((np.abs(level - 0.5) <= 0.45).mean())


def test_intervals_of_a_users_own_likelihood():
    x, _ = line(5)
    model = lift(nn.Linear(3, 1), lambda f: dist.StudentT(5.0, f[:, 0], 2.0), num_data=5)
    upper = predict(model, EnsemblePatchGuide.map(model), x).interval(0.8)[1]
    np.testing.assert_allclose(
        upper, stats.t.ppf(0.9, 5, model.net(x)[:, 0].detach(), 2), atol=0.25
    )


def test_layers_are_enumerated_when_that_is_cheaper():
    x, _ = classes()
    model, guide = classifier(**JOINT | {"coupling": "layer"})
    expected = 0
    for i, j in itertools.product(range(3), repeat=2):
        values = {n: m[i if n.startswith("1") else j] for n, m in guide.components().items()}
        expected += WEIGHTS[i] * WEIGHTS[j] * network_with(model.net, values)(x).softmax(1)
    torch.testing.assert_close(predict(model, guide, x, num_samples=9).mean, expected)


def test_balanced_draws_use_each_component_in_proportion():
    x = torch.eye(3)
    guide = EnsemblePatchGuide(linear_model, **JOINT | {"coupling": "element"})
    mean = guide.mean(x, x[0])["w"]
    torch.testing.assert_close(predict(linear_model, guide, x, num_samples=10).mean, mean)
    assert not torch.allclose(
        predict(linear_model, guide, x, num_samples=10, balanced=False).mean, mean
    )


@pytest.mark.parametrize("kind", ["default", "points", "noisy", "autonormal", "hand-written"])
def test_every_batch_meets_the_same_draws(kind):
    x, y = line()
    model, guide = regressor(coupling="element", sigma=0.3 * (kind == "noisy"), gains=None)
    if kind == "default":
        model, guide = regressor(init_spread=0.3)
    if kind == "autonormal":
        guide = AutoNormal(model, init_loc_fn=init_to_network)
    if kind == "hand-written":
        model, guide = linear_model, EnsemblePatchGuide(linear_model, sigma=0.3)
        guide(x, y)
    results = []
    for inputs, size in ((x, 7), (x, 100), (DataLoader(TensorDataset(x, y), 9), None)):
        torch.manual_seed(1)
        results.append(predict(model, guide, inputs, num_samples=6, batch_size=size))
    assert results[0].disagreement.min() > 1e-4
    for other in results[1:]:
        torch.testing.assert_close(other.log_prob(y), results[0].log_prob(y))


@pytest.mark.parametrize("after", [nn.Identity(), nn.Flatten(), nn.ReLU(inplace=True), nn.Tanh()])
def test_the_backbone_runs_once_if_only_the_output_layer_varies(after):
    x, _ = classes()
    model = lift(small_net().append(after), "categorical", num_data=40, sites="output")
    guide = EnsemblePatchGuide(model, **JOINT)
    expected = np.tensordot(WEIGHTS, special.softmax(outputs(model, guide, x), -1), 1)
    calls = count_calls(model.net[0])
    np.testing.assert_allclose(predict(model, guide, x).mean, expected, atol=1e-6)
    assert len(calls) == (1 if isinstance(after, nn.Identity | nn.Flatten) else 3)


def test_modes_and_statistics_are_left_alone():
    x, y = classes()
    model, guide = classifier()
    model.net[2].eval()
    before, modes = state_of(model, guide), [m.training for m in model.modules()]
    predict(model, guide, x)
    with pytest.raises(ValueError, match="label 3"):
        evaluate(model, guide, (x, y + 1))
    assert_same(state_of(model, guide), before)
    assert [m.training for m in model.modules()] == modes


def test_a_network_inside_a_function_is_put_in_evaluation_mode():
    net, (x, y) = small_net(outputs=1), classes()

    def model(x, y):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("target", dist.Normal(net(x)[:, 0] + shift, 1).to_event(1), obs=y)

    guide = EnsemblePatchGuide(model, sigma=1e-6)
    guide(x, y.float())
    prediction = predict(model, guide, x)
    assert net.training and net[1].num_batches_tracked == 0
    torch.testing.assert_close(prediction.mean, net.eval()(x)[:, 0] + guide.mean()["shift"])
    assert evaluate(model, guide, (x, y.float()))["nll"] == pytest.approx(
        -prediction.log_prob(y).mean().item()
    )


def test_wrong_pairs_and_shapes_are_refused():
    x, y = line()
    guide = EnsemblePatchGuide(linear_model)
    guide(x, y)
    with pytest.raises(ValueError, match="each target would count many times"):
        evaluate(linear_model, guide, (x, y[:, None]))
    with pytest.raises(ValueError, match="lengths differ"):
        fit(linear_model, guide, (x, y[1:]), epochs=1)
    with pytest.raises(ValueError, match="targets have shape"):
        predict(linear_model, guide, x).log_prob(y[:5])
    with pytest.raises(ValueError, match="num_samples"):
        predict(linear_model, guide, x, num_samples=0)
    with pytest.warns(match="another"), pytest.raises(ValueError, match="disagree about the sites"):
        predict(lift(nn.Linear(3, 1), "normal", num_data=40), regressor()[1], x)


def by_svi(model, guide, data, epochs):
    svi = pyro.infer.SVI(
        model.train(), guide, pyro.optim.Adam({"lr": 0.1}), pyro.infer.Trace_ELBO()
    )
    for _ in range(epochs):
        svi.step(*data)


@pytest.mark.parametrize("train", [fit, by_svi])
@pytest.mark.parametrize("kind", [EnsemblePatchGuide, AutoNormal])
@pytest.mark.parametrize("lifted_again", [False, True])
def test_a_second_guide_on_a_network_leaves_the_first_its_fit(train, kind, lifted_again):
    data, (model, first) = classes(), classifier()
    train(model, first, data, epochs=3)
    before = evaluate(model, first, data)
    other = lift(model.net, "categorical", num_data=40) if lifted_again else model
    train(other, second := kind(other), data, epochs=3)
    theirs = evaluate(other, second, data, seed=0)
    assert evaluate(model, first, data) == before != theirs
    fit(model, first, data, epochs=1, lr=0.0, holdout=None)  # The network is the first's again.
    assert (train, kind) == (by_svi, AutoNormal) or evaluate(other, second, data, seed=0) == theirs


def test_a_network_that_was_changed_by_hand_is_named():
    data, (model, guide) = classes(), classifier()
    fit(model, guide, data, epochs=1)
    model.net[0].weight.data.mul_(2)
    with pytest.warns(UserWarning, match="have changed since"):
        evaluate(model, guide, data)


def test_draws_that_cannot_be_held_are_refused_at_once():
    model, guide = regressor()
    with pytest.raises(ValueError, match="at most 1,000,000"):
        predict(model, guide, line()[0], num_samples=10**7)
    with pytest.raises(MemoryError, match="Lower num_samples"):
        predict(model, guide, torch.zeros(10**6, 3), num_samples=10**6)


def test_the_backbone_runs_once_for_several_inputs():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 5), nn.Linear(5, 3)

        def forward(self, a, b):
            calls.append(len(a))
            return self.head(self.body(a + b))

    calls, x = [], classes()[0]
    model = lift(Pair(), "categorical", num_data=40, sites="head", output="head")
    predict(model, EnsemblePatchGuide(model), {"a": x, "b": x})
    assert calls == [40]


def test_a_generator_decides_the_draws():
    (model, guide), x = classifier(), torch.randn(5, 4)
    generator = torch.Generator().manual_seed(1)
    first, second = (predict(model, guide, x, seed=generator).mean for _ in range(2))
    assert not torch.allclose(first, second)
    assert torch.equal(predict(model, guide, x, seed=generator.manual_seed(1)).mean, first)


@pytest.mark.parametrize("middle", [nn.LayerNorm, nn.Identity])
def test_the_default_patch_without_gains_is_averaged_over_each_batch(middle):
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 6), nn.ReLU(True), middle(6), nn.Linear(6, 3))
    model = lift(net, "categorical", num_data=9)
    assert ("1.bias" in model.site_names) == (middle is nn.Identity)
    guide, x = EnsemblePatchGuide(model, coupling="joint", gains=None), torch.randn(9, 2, 2)
    mean = predict(model, guide, x, batch_size=3).mean
    members = [network_with(net, component(guide, k))(x).softmax(1) for k in range(5)]
    torch.testing.assert_close(mean, torch.stack(members).mean(0))


@pytest.mark.parametrize("apart", [0.1, 30.0])
def test_intervals_of_student_t_draws_are_exact(apart, double):
    (model, guide), x = regressor("student_t", coupling="joint", gains=None), torch.randn(6, 3)
    guide.components()["3.bias"].data += apart * torch.arange(5.0)[:, None]
    locs = np.stack(
        [network_with(model.net, component(guide, k))(x).detach()[:, 0] for k in range(5)]
    )
    for end, level in zip(predict(model, guide, x).interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_allclose(stats.t.cdf(end, 2 + np.e, locs).mean(0), level, atol=1e-9)


def test_the_first_layer_runs_once_for_each_batch_and_changes_no_draw():
    layers = nn.Conv1d(1, 4, 2), nn.ReLU(inplace=True), nn.MaxPool1d(2), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    model, x, calls = lift(net, "categorical", num_data=6), torch.randn(6, 1, 5), []
    guide = EnsemblePatchGuide(model, sigma={"*._in_gain": 0.3})

    class Counted(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    with Counted():
        remembered = predict(model, guide, x, batch_size=3)
    assert calls.count(torch.conv1d) == 2 and calls.count(nn.functional.linear) == 2 * 2 * 5
    net.train = net.train  # A method of its own makes the network run in place, and whole.
    torch.testing.assert_close(predict(model, guide, x).mean, remembered.mean)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_posteriors_draws_share_one_pass_of_a_backbone_with_several_inputs(by_name):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 2), nn.Linear(2, 3)

        def forward(self, a, b):
            return self.head(self.body(a + b).tanh())

    x, y = classes()
    inputs = {"a": x, "b": x} if by_name else (x, x)
    model = lift(Sum(), "categorical", num_data=40, sites="head", output="head")
    guide, calls = posterior(model, inputs, y), count_calls(model.net.body)
    assert predict(model, guide, inputs).num_draws > 100 and len(calls) == 1


@pytest.mark.parametrize("likelihood", ["categorical", "normal"])
def test_a_network_that_squeezes_its_output_predicts_a_last_batch_of_one_row(likelihood):
    class Squeezing(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    x, net = classes(9)[0], Squeezing(*small_net()).eval()
    guide = EnsemblePatchGuide.map(model := lift(net, likelihood, num_data=9))
    expected = net(x).softmax(1) if likelihood == "categorical" else net(x)
    torch.testing.assert_close(predict(model, guide, x, batch_size=4).mean, expected)
