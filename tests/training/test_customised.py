"""Subclasses, hooks and likelihoods of the user's own take part in training and prediction."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save
from pyro_empatch.network import LiftedModel, Likelihood
from pyro_empatch.prediction import calibrate
from pyro_empatch.training import DirectLoss

from ..scenarios import classes, classifier, fit, line, plain_fit, seeded_mean, small_net, state_of


class Pulled(EnsemblePatchGuide):
    """Adds a term that holds the output layer's bias at 3."""

    def forward(self, *args, **kwargs):
        values = super().forward(*args, **kwargs)
        pyro.factor("pull", 1e3 * (values["3.bias"] - 3).square().sum(), has_rsample=True)
        return values


class Shifted(LiftedModel):
    def forward(self, x, y=None):
        return super().forward(x + pyro.param("shift", torch.zeros(4)), y)


def test_a_guides_own_forward_shapes_the_fit():
    model = classifier()[0]
    fit(model, guide := Pulled(model, 1), classes(), epochs=150, lr=0.1)
    torch.testing.assert_close(guide.mean()["3.bias"], torch.full((3,), 3.0), atol=0.05, rtol=0)


def test_a_models_own_forward_is_called_and_its_parameters_train():
    model = classifier(nn.LayerNorm)[0]
    model.__class__ = Shifted
    fit(model, EnsemblePatchGuide(model), classes(), epochs=3)
    assert pyro.param("shift").all()


@pytest.mark.parametrize("per_example", [False, True])
def test_a_hook_on_the_inputs_equals_changed_inputs(per_example):
    (x, y), results = classes(), []
    for hooked in (False, True):
        torch.manual_seed(1)
        model, guide = classifier(coupling="joint", per_example=per_example)
        if hooked:
            model.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
        inputs, sgd = x if hooked else -x, lambda groups: torch.optim.SGD(groups, 0.1)
        torch.manual_seed(2)
        options = {"bootstrap": True, "anchor": True, "batch_size": 16, "optimizer": sgd}
        history = fit(model, guide, (inputs, y), epochs=3, **options)
        results.append((state_of(model, guide), seeded_mean(model, guide, inputs), history.nll))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_hooks_see_every_step_even_if_a_callback_adds_them():
    (model, guide), calls = classifier(init_spread=0.3), []

    def add(epoch):
        if epoch.number == 0:
            guide.register_forward_hook(lambda *_: calls.append(1))

    plain_fit(model, guide, classes(), epochs=3, batch_size=10, callbacks=[add])
    assert len(calls) == 8


def test_the_fast_path_stays_for_everyone_else(monkeypatch):
    pair = classifier()
    monkeypatch.setattr(pyro, "sample", lambda *_, **__: pytest.fail("It went through Pyro."))
    assert len(fit(*pair, classes(), epochs=2, validation=classes())) == 2


def test_direct_loss_calls_a_subclass_as_svi_would():
    data, model = classes(), classifier()[0]
    guide, gradients = Pulled(model, sigma=0.1), []
    for loss in (DirectLoss(model, guide), lambda *a: Trace_ELBO()(model, guide)(*a) / 40):
        torch.manual_seed(1)
        gradients.append(
            torch.autograd.grad(loss(*data), [*guide.parameters(), model.net[0].weight])
        )
    torch.testing.assert_close(*gradients)


class OwnNormal(Likelihood):
    name, tempers = "own normal", "scale"

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(1))

    def base(self, output):
        return dist.Normal(output[:, 0], self.log_scale.exp() * self.factor)

    def scores(self, prediction, y):
        return super().scores(prediction, y) | {"mae": (prediction.mean - y).abs()}


def test_a_likelihood_of_ones_own_does_all_that_a_built_in_one_does(tmp_path):
    (x, y), net, results = line(), small_net(nn.LayerNorm, 3, 1), []

    def build(likelihood):
        model = lift(copy.deepcopy(net), likelihood, num_data=40)
        return model, EnsemblePatchGuide(model, coupling="joint")

    for likelihood in ("normal", OwnNormal()):
        torch.manual_seed(1)
        fit(*(pair := build(likelihood)), (x, y), epochs=5)
        results.append({"factor": calibrate(*pair, (x, y)), **evaluate(*pair, (x, y))})
    error = (predict(*pair, x).mean - y).abs().mean().item()
    assert results[1] == pytest.approx(results[0] | {"mae": error}, rel=1e-4)
    save(tmp_path / "fit", *pair)
    load(tmp_path / "fit", *(fresh := build(OwnNormal())))
    assert evaluate(*fresh, (x, y))["nll"] == results[1]["nll"]


def test_a_distribution_of_ones_own_decides_what_a_label_outside_its_support_means():
    class Padded(dist.Categorical):
        def log_prob(self, value):
            return super().log_prob(value.abs() % 3).where(value != -100, 0)

    x, net = torch.randn(40, 5, 4), small_net(nn.LayerNorm)
    y = x[..., :3].argmax(-1).index_fill(1, torch.tensor([3, 4]), -100)
    expected = nn.functional.cross_entropy(net(x).mT, y, reduction="sum").item() / 40
    model = lift(net, lambda logits: Padded(logits=logits, validate_args=False), num_data=40)
    history = plain_fit(model, EnsemblePatchGuide.map(model), (x, y), epochs=30, lr=0.05)
    assert history.nll[0] == pytest.approx(expected, rel=1e-4) and history.nll[-1] < expected / 2
