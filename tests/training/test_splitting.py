"""Which rows are held out."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from pyro_empatch.training.splitting import distinct_rows, hold_out


def test_the_split_of_joined_data_sets_does_not_depend_on_where_they_lie_in_memory():
    first, second = ([(torch.randn(size), 0) for size in range(1, 6)] for _ in range(2))
    for parts in ([first, second, first], [second, first, second]):
        assert distinct_rows(ConcatDataset(parts), tuple, 15).tolist() == [*range(10), *range(5)]


@pytest.mark.parametrize(
    "holding",
    [
        lambda *data: data,
        TensorDataset,
        lambda *data: DataLoader(Subset(TensorDataset(*data), range(100)), 10),
    ],
)
def test_every_class_keeps_a_row_to_train_on(holding):
    x, rows = torch.randn(100, 2), torch.arange(100)
    y = rows.where(rows < 30, 30)
    for fold in range(5):
        kept = hold_out(holding(x, y), tuple, rows, 20, fold, classes=True).numbers
        assert len(y[kept].unique()) == 31 and len(kept) <= 90
    assert hold_out(holding(x, rows), tuple, rows, 20, classes=True) is None
