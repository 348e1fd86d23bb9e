"""Targets that single precision cannot hold."""

import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

from pyro_empatch import evaluate, export, load, predict, save
from pyro_empatch.training import Recipe

from ..scenarios import fit, line, regressor


def fitted(likelihood, x, y):
    torch.manual_seed(1)
    fit(*(pair := regressor(likelihood, len(x))), (x, y), epochs=10, holdout=0.2)
    return pair


@pytest.mark.parametrize("likelihood", ["normal", "student_t", "heteroscedastic"])
@pytest.mark.parametrize("offset", [1.7e9, 1.7e12])
def test_an_offset_moves_every_result_and_changes_nothing_else(likelihood, offset, tmp_path):
    x, y = line(300)
    y = (300 * y).round().double()
    y[0] -= y.sum()
    near, far = (fitted(likelihood, x, y + shift) for shift in (0, offset))
    save(tmp_path / "fit", *far)
    load(tmp_path / "fit", *(far := regressor(likelihood, len(x))))
    wanted, moved = predict(*near, x), predict(*far, x)
    assert_close(moved.mean - offset, wanted.mean.double(), atol=0.1, rtol=0)
    assert_close(moved.interval()[1] - offset, wanted.interval()[1].double(), atol=1, rtol=0)
    assert_close(export(*far)(x)[0] - offset, moved.mean - offset, atol=1, rtol=0)
    for targets in (y + offset, (y + offset).long().numpy()):
        assert evaluate(*far, (x, targets)) == pytest.approx(evaluate(*near, (x, y)), rel=1e-3)


def test_a_recipe_centres_the_targets_of_svi():
    (x, y), (model, guide) = line(300), regressor(rows=200)
    y, svi = 1.7e9 + y.double(), SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    with Recipe(model, guide, (x[:200], y[:200]), holdout=(x[200:], y[200:]), epochs=80) as recipe:
        for _ in recipe:
            svi.step(x[:200], y[:200])
    assert evaluate(model, guide, (x, y))["rmse"] < 0.6


@pytest.mark.parametrize("unit", [1e20, 1e-22])
def test_a_variance_beyond_the_precision_is_refused(unit):
    x, y = line()
    with pytest.raises(ValueError, match="precision cannot hold"):
        fit(*regressor(), (x, unit * y), epochs=1)
