"""Networks that end in a softmax or a sigmoid."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift, predict

from ..scenarios import (
    classes,
    fit,
)


@pytest.mark.parametrize(
    ("last", "name"), [(nn.Softmax(1), "categorical"), (nn.Sigmoid(), "bernoulli")]
)
def test_probabilities_are_not_read_as_logits(last, name):
    net, x = nn.Sequential(nn.Linear(4, 3), last), 3 * classes()[0]
    model = lift(net, name, num_data=40)
    assert_close(predict(model, EnsemblePatchGuide.map(model), x).mean, net(x))


class Untraceable(nn.Linear):
    def __init__(self, outputs, last):
        super().__init__(4, outputs)
        self.last = last

    def forward(self, x):
        return self.last(super().forward(x)) if len(x) else x


@pytest.mark.parametrize(
    ("likelihood", "outputs", "last"),
    [
        ("categorical", 3, lambda z: z.softmax(1)),
        ("bernoulli", 1, lambda z: z.sigmoid()[:, 0]),
        ({"a": "bernoulli"}, 1, lambda z: {"a": z.sigmoid()}),
    ],
)
def test_a_last_activation_that_no_trace_shows_is_undone(likelihood, outputs, last):
    (x, y), net = classes(), Untraceable(outputs, last)
    model = lift(net, likelihood, num_data=40)
    fit(model, guide := EnsemblePatchGuide.map(model), (x, y.clamp_max(1)), epochs=2)
    expected = net(x)["a"][:, 0] if isinstance(likelihood, dict) else net(x)
    torch.testing.assert_close(predict(model, guide, x).mean, expected)


def test_only_the_head_that_ends_in_a_sigmoid_has_it_undone():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.sold, self.price = nn.Linear(4, 5), nn.Linear(5, 1), nn.Linear(5, 1)

        def forward(self, x):
            features = self.body(x)
            return {"sold": torch.sigmoid(self.sold(features)), "price": self.price(features)}

    (x, y), net = classes(), Heads()
    model = lift(net, {"sold": "bernoulli", "price": "normal"}, num_data=40)
    targets = {"sold": (y > 0).float(), "price": x[:, 0]}
    fit(model, guide := EnsemblePatchGuide.map(model), (x, targets), epochs=2)
    for site, output in net(3 * x).items():
        assert_close(predict(model, guide, 3 * x, site=site).mean, output[:, 0])
