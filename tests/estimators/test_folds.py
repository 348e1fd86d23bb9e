"""Which rows are held out, and how many of them set the calibration."""

import pytest
import torch

from pyro_empatch.estimators.network import network, patched
from pyro_empatch.estimators.regressor import TableNoise
from pyro_empatch.estimators.rows import Rows, folds
from pyro_empatch.estimators.search import search


def numbered(count):
    y = torch.randperm(count).float()
    return Rows(y[:, None] / count, y, torch.ones(count))


@pytest.mark.parametrize("count", [2, 7, 103])
def test_each_row_is_held_out_once_and_each_fold_spans_the_targets(count):
    splits = list(folds(numbered(count)))
    assert sorted(torch.cat([held.y for _, held in splits]).tolist()) == list(range(count))
    for train, held in splits:
        assert sorted([*train.y.tolist(), *held.y.tolist()]) == list(range(count))
        assert (held.y // 5).unique().numel() == len(held.y) >= count // 5


@pytest.mark.parametrize(
    ("count", "most", "calibrating"), [(400, 200, 240), (400, 30, 160), (1000, 30, 200)]
)
def test_further_folds_calibrate_until_rows_suffice_or_steps_run_out(count, most, calibrating):
    def build(rows, candidate):
        net = network(rows.x, 2, 4, 1, embedded=False)
        return patched(net, TableNoise(torch.ones(1)), len(rows.y), candidate.prior_scale, 2)

    rows, worsening = numbered(count), iter(range(100))
    rows = rows._replace(y=rows.y / count)
    found = search(rows, build, lambda pair, held: next(worsening), most)
    held = torch.cat([trial.held.y for trial in found.trials])
    assert len(held.unique()) == len(held) == calibrating
