import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import nn

from pyro_empatch import EnsemblePatchGuide, lift
from pyro_empatch.network import InputGain
from pyro_empatch.prediction import sample_network
from pyro_empatch.training import DirectLoss, refresh_statistics

from ..scenarios import (
    COUPLINGS,
    choosing,
    classes,
    classifier,
    fit,
    free_classifier,
    network_with,
    prices,
    shifts_apart,
    small_net,
)

LAYERS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "layer": lambda: nn.LayerNorm([4, 5]),
    "rms": lambda: nn.RMSNorm(5),
    "frozen batch": lambda: nn.BatchNorm1d(4).eval(),
    "gain": lambda: InputGain(5),
    "linear": lambda: nn.Linear(5, 2),
    "convolution": lambda: nn.Conv1d(4, 2, 3, padding=1),
}


@pytest.mark.parametrize("coupling", ["joint", "layer", "unit"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_row_gets_exactly_its_own_component(layer, coupling):
    net, x = nn.Sequential(LAYERS[layer]()), torch.randn(6, 4, 5)
    model = lift(net, "normal", num_data=6, sites="all")
    guide = EnsemblePatchGuide(model, 3, sites="all", coupling=coupling, sigma=0, per_example=True)
    drawn = poutine.trace(shifts_apart(guide)).get_trace(x)
    observed = poutine.trace(poutine.replay(model, drawn)).get_trace(x).nodes["obs"]
    outputs, rows = observed["fn"].mean, observed["infer"]["empatch_rows"]["0.weight"]
    for i in range(6):
        values = {}
        for name, means in guide.components().items():
            index = rows.index(name)[i].view(-1, *[1] * (means.dim() - 2)).expand_as(means[0])
            values[name] = means.gather(0, index[None])[0]
        torch.testing.assert_close(outputs[i], network_with(net, values)(x)[i])


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.slow
def test_same_gradient_as_one_draw_a_step_with_less_variance(coupling):
    x, y = classes()
    gradients = []
    for per_example in (False, True):
        torch.manual_seed(1)
        options = {"num_components": 3, "weights": [0.2, 0.3, 0.5], "init_spread": 1}
        model, guide = classifier(
            nn.LayerNorm, coupling=coupling, per_example=per_example, **options
        )
        loss, parameters = DirectLoss(model, guide), [*guide.parameters(), model.net[0].weight]
        draws = [torch.autograd.grad(loss(x, y), parameters) for _ in range(400)]
        gradients.append(torch.stack([nn.utils.parameters_to_vector(draw) for draw in draws]))
    by_step, by_example = gradients
    error = ((by_step.var(0) + by_example.var(0)) / 400).sqrt()
    assert ((by_step.mean(0) - by_example.mean(0)).abs() / error).max() < 4.5
    assert by_example.var(0).sum() < 0.75 * by_step.var(0).sum()


def test_stock_svi_reaches_every_component_in_one_step():
    x, y = classes()
    model, guide = free_classifier(coupling="joint")
    Trace_ELBO().differentiable_loss(model, choosing(guide, [0]), x, y).backward()
    assert all(means.grad.flatten(1).any(1).all() for means in guide.components().values())


def two_gains(coupling, per_example):
    """Components with gains of 1 and 3, upstream of a BatchNorm layer."""
    net = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1, affine=False))
    model = lift(net, "normal", num_data=4000, sites="0.weight")
    guide = EnsemblePatchGuide(model, 2, coupling=coupling, per_example=per_example)
    guide.components()["0.weight"].data = torch.tensor([[1.0], [3.0]])
    x = torch.randn(4000, 1)
    fit(model, guide, (x, x), epochs=3, lr=0, batch_size=200)
    model.train()
    return model, guide, x


def scales(model, guide, x):
    return [sample_network(model, guide, component=k)(x).std().item() for k in range(2)]


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_statistics_are_the_mixtures_in_training_and_prediction_alike(coupling):
    assert scales(*two_gains(coupling, None)) == pytest.approx([5**-0.5, 3 * 5**-0.5], rel=0.04)


def test_with_one_draw_a_step_each_component_gets_its_own_statistics():
    model, guide, x = two_gains("joint", False)
    assert scales(model, guide, x) == pytest.approx([1, 1], rel=0.02)
    Trace_ELBO().differentiable_loss(model, guide, x, x)  # One look at the loss is no training.
    assert scales(model, guide, x) == pytest.approx([1, 1], rel=0.02)
    Trace_ELBO().differentiable_loss(model, guide, x, x)
    with pytest.warns(UserWarning, match="running statistics have changed"):
        assert scales(model, guide, x)[1] > 1.2
        refresh_statistics(model, guide, x)
        assert scales(model, guide, x) == pytest.approx([1, 1], rel=0.02)


def test_components_keep_their_statistics_when_the_targets_have_large_units():
    model = lift(small_net(features=3, outputs=1), "normal", num_data=200)
    guide = EnsemblePatchGuide(model, coupling="joint", per_example=False, gains=None)
    fit(model, guide, prices(200), epochs=3, holdout=None)
    means = [sample_network(model, guide, component=k)[1].running_mean for k in range(2)]
    assert any(key.startswith("statistics.") for key in guide.state_dict())
    assert not torch.equal(means[0], model.net[1].running_mean)


def test_a_layer_that_cannot_draw_by_row_is_refused_under_joint_coupling():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return x * self.weight.exp()

    model = lift(nn.Sequential(Scale(), nn.Linear(4, 3)), "categorical", num_data=40, sites="all")
    guide = EnsemblePatchGuide(model, sites="all", coupling="joint", per_example=True)
    with pytest.raises(ValueError, match="per_example=False"):
        fit(model, guide, classes(), epochs=1)
