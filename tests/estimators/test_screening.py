"""Tables with many numbers."""

import numpy as np
import pytest

from pyro_empatch.estimators import EnsemblePatchRegressor
from pyro_empatch.estimators.screening import Screen


def normals(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def test_a_narrow_table_is_left_as_it_is():
    x = normals(100, 64)
    np.testing.assert_array_equal(Screen(x, normals(100, 1))(x), x)


def test_slopes_and_curves_are_found_among_thousands_of_columns():
    x = normals(400, 3000)
    y = x[:, [7]] + x[:, [2900]] ** 2 + 0.3 * x[:, [1500]] + 0.2 * normals(400, 1)
    screen = Screen(x, y)
    assert {7, 1500, 2900} <= set(screen.columns) and len(screen.selected) <= 4


def test_shared_factors_become_components():
    hidden = normals(300, 3)
    x = hidden @ normals(3, 1000) / 3 + normals(300, 1000)
    screen = Screen(x, normals(300, 1))
    components = screen(x)[:, len(screen.columns) :]
    assert components.shape[1] == 3
    assert (np.linalg.lstsq(components, hidden - hidden.mean(0), rcond=None)[1] < 0.03 * 300).all()


@pytest.mark.parametrize(("rows", "columns", "relevant"), [(1500, 300, 300), (2000, 2100, 120)])
def test_more_relevant_columns_than_are_chosen_stay_quietly(rows, columns, relevant):
    x = normals(rows, columns)
    screen = Screen(x, x[:, :relevant].sum(1, keepdims=True))
    assert set(range(relevant)) <= set(screen.columns) and screen.selected.sum() <= 40


@pytest.mark.parametrize("slope", [0, 3])
def test_the_choice_of_columns_does_not_flatter_the_intervals(slope):
    x = normals(1200, 2000)
    y = slope * x[:, 1234] + normals(1200)
    estimator = EnsemblePatchRegressor(4, width=24, depth=2, max_steps=100, random_state=0)
    mean, std = estimator.fit(x[:200], y[:200]).predict(x[200:], return_std=True)
    assert np.std(mean - y[200:]) < 1.15 and std.mean() == pytest.approx(1, abs=0.2)
