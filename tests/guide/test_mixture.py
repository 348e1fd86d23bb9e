import numpy as np
import pytest
import torch
from scipy import optimize, stats

from pyro_empatch.guide.mixture import Mixture


def test_components_of_weight_zero_are_never_picked():
    mixture = Mixture(5, [0, 0.3, 0, 0.7, 0], 0)
    uniform = torch.tensor([0, 0.29, 0.3001, 1 - 2**-24, 1.0])
    assert mixture.pick(uniform).tolist() == [1, 1, 3, 3, 3]


@pytest.mark.parametrize("level", [0.01, 0.3, 0.5, 0.95])
def test_quantile_inverts_the_distribution_function(level):
    weights, means = np.array([0.2, 0.5, 0.3]), np.array([2.0, -1.0, 0.5])
    expected = optimize.brentq(lambda t: weights @ stats.norm.cdf(t, means, 0.4) - level, -9, 9)
    quantile = Mixture(3, weights, 0.4).quantile(torch.tensor(means), level)
    assert float(quantile) == pytest.approx(expected, abs=1e-9)


def test_quantile_of_points_is_a_point():
    mixture, means = Mixture(3, [0.2, 0.5, 0.3], 0), torch.tensor([2.0, -1.0, 0.5])
    assert [float(mixture.quantile(means, q)) for q in (0, 0.5, 0.6, 0.81, 1)] == [
        -1,
        -1,
        0.5,
        2,
        2,
    ]
