import numpy as np
import torch
from scipy import stats

from pyro_empatch.training.bootstrap import row_weights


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
