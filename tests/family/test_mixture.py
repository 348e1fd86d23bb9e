import numpy as np
import pytest
import torch
from scipy import optimize, stats

from pyro_empatch._family.mixture import Mixture, row_weights


def test_components_of_weight_zero_are_never_picked():
    mixture = Mixture(5, [0, 0.3, 0, 0.7, 0], 0)
    uniform = torch.tensor([0, 0.29, 0.3001, 1 - 2**-24, 1.0])
    assert mixture.pick(uniform).tolist() == [1, 1, 3, 3, 3]


@pytest.mark.parametrize("level", [0.01, 0.3, 0.5, 0.95])
def test_quantile_inverts_the_distribution_function(level):
    weights, means = np.array([0.2, 0.5, 0.3]), np.array([2.0, -1.0, 0.5])
    expected = optimize.brentq(lambda t: weights @ stats.norm.cdf(t, means, 0.4) - level, -9, 9)
    found = Mixture(3, weights, 0.4).quantile(torch.tensor(means), level)
    assert float(found) == pytest.approx(expected, abs=1e-9)


def test_quantile_of_points_is_a_point():
    mixture, means = Mixture(3, [0.2, 0.5, 0.3], 0), torch.tensor([2.0, -1.0, 0.5])
    assert [float(mixture.quantile(means, q)) for q in (0, 0.5, 0.6, 0.81, 1)] == [
        -1,
        -1,
        0.5,
        2,
        2,
    ]


def test_row_weights_are_poisson_and_unrelated_between_rows_and_components():
    weights = row_weights(3, 20, torch.arange(20)[:, None], torch.arange(20_000)).double()
    shares = torch.bincount(weights.long().flatten())[:5] / weights.numel()
    np.testing.assert_allclose(shares, stats.poisson.pmf(range(5), 1), atol=0.003)
    between = torch.corrcoef(weights)[~torch.eye(20, dtype=bool)]
    assert (between + 1 / 19).abs().max() < 0.06  # Each row's total is held near K.
    assert torch.corrcoef(torch.stack([weights[0, 1:], weights[0, :-1]]))[0, 1].abs() < 0.03


def test_row_weights_need_no_table_of_all_rows():
    rows = torch.tensor([10**15, 7, 10**12] * 2)
    weights = row_weights(3, 50, torch.arange(50)[:, None], rows)
    assert torch.equal(weights[:, :3], weights[:, 3:])
    assert not torch.equal(weights, row_weights(4, 50, torch.arange(50)[:, None], rows))
