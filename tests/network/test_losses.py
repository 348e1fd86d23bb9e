"""A loss gets what the built-in likelihoods get, and options for labels go by their names."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, lift
from pyro_empatch.training import DirectLoss

from ..scenarios import classes, line, small_net


def data_term(net, likelihood, x, y, **options):
    model = lift(net, likelihood, num_data=len(x), prior_scale=1e9, **options)
    guide = EnsemblePatchGuide.map(model)
    return DirectLoss(model, guide)(x, y), guide


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(),
        nn.MSELoss(reduction="sum"),
        lambda out, y: (out - y) ** 2,
        lambda out, y: (out[:, 0] - y).square().mean(),
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_a_loss_pairs_each_row_with_its_target_and_counts_it_once(loss, gaps):
    (x, y), net = line(), nn.Linear(3, 1)
    y = y.where(torch.arange(40) % 4 > 0, torch.nan) if gaps else y
    assert_close(data_term(net, loss, x, y)[0], (net(x)[:, 0] - y).square().nansum() / 40)


def test_a_missing_part_of_a_target_has_no_gradient():
    x, y, net = torch.randn(9, 3), torch.randn(9, 2), nn.Linear(3, 2)
    y[::2, 0] = torch.nan
    loss, guide = data_term(net, nn.MSELoss(), x, y)
    loss.backward()
    expected = (net(x) - y).nan_to_num().sum(0) / 9
    assert_close(guide.components()["bias"].grad[0], expected)


@pytest.mark.parametrize("weights", [pd.Series([3.0, 1, 2], [2, 0, 1]), {2: 3.0, 0: 1.0, 1: 2.0}])
def test_class_weights_go_by_their_labels(weights):
    (x, y), net = classes(), small_net(nn.LayerNorm)
    expected = functional.cross_entropy(net(x), y, torch.tensor([1.0, 2, 3]), reduction="sum") / 40
    assert_close(data_term(net, "categorical", x, y, class_weight=weights)[0], expected)
    with pytest.raises(ValueError, match="index of class_weight"):
        lift(net, "categorical", num_data=40, class_weight=pd.Series(1.0, list("abc")))


def test_weights_of_positive_labels_go_by_the_targets_columns():
    x, y, net = torch.randn(9, 3), torch.rand(9, 2).round(), nn.Linear(3, 2)
    frame, named = pd.DataFrame(y.numpy(), columns=["a", "b"]), pd.Series({"b": 5.0, "a": 2.0})
    terms = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0, 5]), reduction="sum")(net(x), y)
    assert_close(data_term(net, "bernoulli", x, frame, pos_weight=named)[0], terms / 9)


def test_heads_take_their_columns_of_a_frame():
    class Two(nn.Linear):
        def forward(self, x):
            return dict(zip("ab", super().forward(x).T, strict=True))

    x, y = torch.randn(9, 3), {"b": torch.randn(9), "a": torch.randn(9)}
    model = lift(Two(3, 2), {"a": "normal", "b": "normal"}, num_data=9)
    guide, frame = EnsemblePatchGuide.map(model), pd.DataFrame({k: v.numpy() for k, v in y.items()})
    assert evaluate(model, guide, (x, frame)) == evaluate(model, guide, (x, y))


def test_too_many_classes_are_refused():
    model = lift(nn.Linear(1, 10**6 + 1), "categorical", num_data=1)
    with pytest.raises(ValueError, match="at most 1,000,000 classes"):
        evaluate(model, EnsemblePatchGuide.map(model), (torch.ones(1, 1), torch.tensor([0])))
