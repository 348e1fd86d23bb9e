"""Networks that end in a softmax or a sigmoid."""

import pytest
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


def test_a_softmax_that_cannot_be_seen_in_the_code_is_seen_in_the_output():
    class Hidden(nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(1) if len(x) else x

    model = lift(Hidden(4, 3), "categorical", num_data=40)
    with pytest.warns(UserWarning, match="softmax"):
        fit(model, EnsemblePatchGuide(model), classes(), epochs=1)
