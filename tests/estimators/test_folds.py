"""Which rows are held out, and how many of them set the calibration."""

import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

from pyro_empatch.estimators.network import TableNetwork, patched
from pyro_empatch.estimators.noise import RealNoise
from pyro_empatch.estimators.optimiser import Soap
from pyro_empatch.estimators.rows import Rows, canonical, folds
from pyro_empatch.estimators.search import Search
from pyro_empatch.estimators.table import Table


@pytest.mark.parametrize("count", [2, 7, 103])
def test_each_row_is_held_out_once_and_each_fold_spans_the_targets(count):
    y = np.random.default_rng(0).permutation(count)
    splits = list(folds(y, None, None))
    assert sorted(np.concatenate([held for _, held in splits])) == list(range(count))
    for train, held in splits:
        assert sorted([*train, *held]) == list(range(count))
        assert len(set(y[held] // 5)) == len(held) >= count // 5


@pytest.mark.parametrize(("rows", "count"), [(50, 2), (300, 23), (60_000, 9), (60_000, 5000)])
def test_a_group_is_on_one_side(rows, count):
    random = np.random.default_rng(0)
    groups = random.integers(count, size=rows)
    for train, held in folds(random.normal(size=rows), groups, None):
        assert 0 < len(held) <= 4000 and not set(groups[train]) & set(groups[held])


@pytest.mark.parametrize("groups", [None, np.arange(400) % 20, np.arange(400) // 20])
def test_the_latest_rows_are_held_out_with_their_ties(groups):
    times = np.arange(400) // 7
    splits = list(folds(np.zeros(400), groups, times))
    assert len(splits) == 5 and times[splits[0][1]].min() == 45
    for train, held in splits:
        assert times[train].max() < times[held].min()
        assert groups is None or not set(groups[train]) & set(groups[held])


def test_copies_stay_rows_of_their_own_on_one_side_of_each_split():
    x = np.random.default_rng(0).normal(size=(100, 2))[[*range(100), 3, 3, 8]]
    table = Table(x, np.zeros((103, 0), int), np.ones(103))
    rows, weights, copies = canonical(table, x[:, :1] > 0, np.ones(103))
    assert sorted(rows) == list(range(103)) and (weights == 1).all()
    for train, held in folds(x[rows, 0], None, None, copies):
        assert not set(x[rows[train], 0]) & set(x[rows[held], 0])


def test_a_label_that_a_category_decides_keeps_its_rows():
    codes = np.arange(600)[:, None] % 30
    ordered = canonical(Table(np.zeros((600, 1)), codes, np.ones(600)), codes % 2, np.ones(600))
    assert len(set(ordered.rows)) == len(set(ordered.copies)) == 600


@pytest.mark.parametrize(
    ("count", "most", "calibrating"), [(400, 200, 240), (400, 30, 80), (1000, 200, 200)]
)
def test_further_folds_calibrate_until_rows_suffice_or_steps_run_out(count, most, calibrating):
    def build(rows, candidate):
        net = TableNetwork([5, 4, 2], None, 4, nn.Identity())
        noise = RealNoise(rows.y[:, None].numpy(), np.ones(1)).for_training()
        return patched(net, noise, len(rows.y), candidate.prior_scale, 2, False)

    y, scores = torch.arange(count) / count, iter([9, 9.5, 9.9, 1, 2, 3])
    rows = Rows(y[:, None] * torch.eye(5)[0], y, torch.ones(count), torch.arange(count))
    splits = ((rows.take(a), rows.take(b)) for a, b in folds(y.numpy(), None, None))
    outcome = Search(build, lambda *_: next(scores), most, tqdm(disable=True)).run(rows, splits)
    held = torch.cat([trial.held.y for trial in outcome.trials])
    assert len(held.unique()) == len(held) == calibrating


def test_soap_solves_correlated_least_squares_where_adam_is_slow():
    turn = torch.linalg.qr(torch.randn(12, 12)).Q
    x, truth = torch.randn(200, 12) * torch.logspace(0, -1.5, 12) @ turn, torch.randn(3, 12)

    def error(turned):
        weight = nn.Parameter(torch.zeros(3, 12))
        optimiser = Soap([weight], [weight] * turned, 0.3)
        for step in range(200):
            optimiser.param_groups[0]["lr"] = 0.3 * (1 - step / 200)
            optimiser.zero_grad()
            (x[torch.randint(200, (20,))] @ (weight - truth).T).square().mean().backward()
            optimiser.step()
        return (x @ (weight - truth).T).square().mean().item()

    assert error(True) < error(False) / 3
