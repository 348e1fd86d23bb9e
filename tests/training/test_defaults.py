"""The default start and learning rates, which between them keep the components apart."""

import pytest
import torch
from pyro import poutine
from scipy.stats import norm
from torch import nn

from pyro_empatch import EnsemblePatchGuide, lift

from ..scenarios import classes, classifier, fit, small_net


@pytest.mark.parametrize(("depth", "expected"), [(2, 0.3), (25, 0.2)])
def test_the_first_spread_shares_one_variance_between_the_layers(depth, expected):
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth + 1)))
    gains = EnsemblePatchGuide(lift(net, "categorical", num_data=9)).components()["1._in_gain"]
    torch.testing.assert_close(gains.std(0, correction=0), torch.full((4,), expected))


def test_each_gain_starts_at_shuffled_normal_quantiles_of_its_own_size():
    net = small_net()
    net[1].weight.data = size = torch.tensor([1.0, 2.0, -3.0, 0.1, 0.0, 1.0])
    guide = EnsemblePatchGuide(lift(net, "categorical", num_data=9), init_spread=0.2)
    offsets = guide.components()["1.weight"].detach() - size
    levels = norm.ppf([0.1, 0.3, 0.5, 0.7, 0.9])
    expected = 0.2 * torch.tensor(levels / levels.std()).float()[:, None] * size.abs()
    torch.testing.assert_close(offsets.sort(0).values, expected)
    assert len(offsets[:, size != 0].argmax(0).unique()) > 1


def test_unequal_weights_keep_the_mean_at_the_network():
    model, guide = classifier(num_components=3, weights=[0.1, 0.2, 0.7])
    torch.testing.assert_close(guide.mean()["1.weight"], model.net[1].weight)


@pytest.mark.parametrize(("sites", "apart"), [("patch", False), ("*.bias", True)])
def test_shifts_start_apart_only_without_their_gains(sites, apart):
    model = lift(small_net(), "categorical", num_data=9, sites=sites)
    assert EnsemblePatchGuide(model).components()["1.bias"].any() == apart


def rates(model, guide, **options):
    """Each site's learning rate in the first epoch, which is one step."""
    found = {}

    def read(epoch):
        for group in epoch.optimizer.param_groups:
            for site, means in guide.components().items():
                if any(means is p for p in group["params"]):
                    found[site] = group["lr"]
        return True

    fit(model, guide, classes(), callbacks=[read], **{"epochs": 10, **options})
    return [found[site] for site in ("1.weight", "1.bias", "3.weight", "3.bias")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [1e-3, 0.01, 0.01, 0.01]), ({"lr": 1e-4}, [1e-4] * 4), ({"patch_lr": 0.5}, [0.5] * 4)],
)
def test_drawn_per_example_only_the_gains_learn_slowly(options, expected):
    assert rates(*classifier(init_spread=0.3), **options) == pytest.approx(expected)


def test_gains_that_start_at_zero_learn_at_the_full_rate():
    net = small_net()
    nn.init.zeros_(net[1].weight)
    model = lift(net, "categorical", num_data=40)
    assert rates(model, EnsemblePatchGuide(model, init_spread=0.3)) == pytest.approx([0.01] * 4)


def test_a_guide_that_was_built_on_a_wrapped_model_gets_the_same_rates():
    model = lift(small_net(), "categorical", num_data=40)
    guide = EnsemblePatchGuide(poutine.scale(model, 1.0), per_example=True)
    guide(*classes())
    assert rates(model, guide) == pytest.approx([1e-3, 0.01, 0.01, 0.01])


def test_a_retrofit_and_a_point_estimate_learn_at_the_full_rate():
    model = lift(small_net().requires_grad_(False), "categorical", num_data=40)
    assert rates(model, EnsemblePatchGuide(model, init_spread=0.3)) == pytest.approx([0.01] * 4)
    assert rates(*classifier(num_components=1)) == pytest.approx([0.01] * 4)


@pytest.mark.parametrize(("epochs", "rate"), [(10, 0.01), (500, 0.007), (5000, 0.003)])
def test_drawn_per_step_the_patch_learns_slowly_only_in_a_long_run(epochs, rate):
    assert rates(*classifier(per_example=False, init_spread=0.3), epochs=epochs) == pytest.approx(
        [rate] * 4
    )


def test_by_default_the_components_step_together_by_the_plain_networks_gradient():
    model, (x, y) = lift(small_net(nn.LayerNorm), "categorical", num_data=40), classes()
    guide = EnsemblePatchGuide(model, coupling="joint")
    before = {name: means.detach().clone() for name, means in guide.components().items()}
    fit(model, guide, (x, y), epochs=1, optimizer=lambda groups: torch.optim.SGD(groups, 0.5))
    steps = before["3.bias"] - guide.components()["3.bias"].detach()
    drawn = int(steps.norm(dim=1).argmax())
    others = steps[torch.arange(5) != drawn]
    torch.testing.assert_close(others, (steps[drawn] / 1.2).expand(4, 3))
    assert others.abs().min() > 1e-4


@pytest.mark.parametrize(("depth", "expected"), [(8, 0.035**0.5), (16, 0.025)])
def test_the_norms_gains_share_the_variance_that_the_factors_leave(depth, expected):
    layers = (layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.LayerNorm(4)))
    model = lift(nn.Sequential(*layers, nn.Linear(4, 4)), "categorical", num_data=9)
    gains = EnsemblePatchGuide(model).components()["1.weight"]
    torch.testing.assert_close(gains.std(0, correction=0), torch.full((4,), expected))
