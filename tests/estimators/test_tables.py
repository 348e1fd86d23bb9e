"""Tables as users hold them."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from pyro_empatch.deployment import one_pass
from pyro_empatch.estimators import EnsemblePatchClassifier, EnsemblePatchRegressor

EFFECTS = {"north": -2.0, "south": 0.0, "west": 2.0}


def regressor(**options):
    return EnsemblePatchRegressor(
        4, **{"width": 24, "depth": 2, "max_steps": 40, "random_state": 0} | options
    )


def table(rows=200):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": random.normal(size=rows),
            "region": random.choice(list(EFFECTS), rows),
            "rooms": random.integers(1, 4, rows),
            "garden": random.random(rows) < 0.5,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, rows), "D"),
            "same": 7.0,
        }
    )
    frame.loc[::9, "size"] = np.nan
    y = frame["size"].fillna(3) + frame["region"].map(EFFECTS) + 0.2 * random.normal(size=rows)
    return frame, y.rename("price")


@pytest.fixture(scope="module")
def fitted():
    return regressor().fit(*table())


def test_it_learns_from_text_and_from_what_is_missing():
    frame, y = table(400)
    estimator = regressor(max_steps=200).fit(frame[:300], y[:300])
    assert estimator.score(frame[300:], y[300:]) > 0.97


SAME = {
    "categories": lambda f: f.astype(
        {"region": pd.CategoricalDtype(["west", "east", *list(EFFECTS)[:2]])}
    ),
    "nullable": lambda f: f.convert_dtypes(),
    "objects": lambda f: f.astype(object),
    "numbers as text": lambda f: f.assign(size=f["size"].map(repr, na_action="ignore")),
    "other units": lambda f: f.assign(size=f["size"] * 2.0**40),
    "another index": lambda f: f.set_axis(np.zeros(len(f))),
    "an empty column": lambda f: f.assign(notes=None),
    "array": lambda f: f.to_numpy(),
    "lists": lambda f: f.to_numpy().tolist(),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_table_in_another_form_gives_the_same_fit(fitted, name):
    frame, y = table()
    other = SAME[name](frame)
    np.testing.assert_allclose(
        regressor().fit(other, y).predict(other), fitted.predict(frame), atol=1e-4
    )


def test_neither_order_matters(fitted):
    frame, y = table()
    expected = fitted.predict(frame)
    np.testing.assert_array_equal(fitted.predict(frame[frame.columns[::-1]]), expected)
    np.testing.assert_array_equal(regressor().fit(frame[::-1], y[::-1]).predict(frame), expected)


def test_an_index_that_contradicts_the_rows_order_is_refused(fitted):
    frame, y = table()
    for call in (regressor().fit, fitted.score, fitted.log_prob):
        with pytest.raises(ValueError, match="index of y is in another order"):
            call(frame, y[::-1])
    with pytest.raises(ValueError, match="index of sample_weight"):
        regressor().fit(frame, y, sample_weight=y[::-1].abs())


def test_several_targets_are_scored_by_name():
    frame, y = table()
    targets = pd.DataFrame({"a": y, "b": -100 * y})
    estimator = regressor().fit(frame, targets)
    assert estimator.score(frame, targets[["b", "a"]]) == estimator.score(frame, targets) > 0.8


def test_arrows_tables_and_columns_give_the_same_fit(fitted):
    arrow = pytest.importorskip("pyarrow")
    frame, y = table()
    whole = arrow.Table.from_pandas(frame.assign(day=frame["day"].dt.date))
    for other in (whole, whole.to_pandas(types_mapper=pd.ArrowDtype)):
        predicted = regressor().fit(other, arrow.array(y)).predict(other)
        np.testing.assert_allclose(predicted, fitted.predict(frame), atol=1e-4)


def test_a_number_that_is_missing_for_the_first_time_widens_the_interval():
    random = np.random.default_rng(0)
    x = random.normal(size=(900, 2))
    y = 3 * x[:, 0] + x[:, 1] + 0.3 * random.normal(size=900)
    estimator = regressor(max_steps=100).fit(x[:300], y[:300])
    lower, upper = estimator.predict_interval(x[300:] * [np.nan, 1]).T
    assert np.mean((lower < y[300:]) & (y[300:] < upper)) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 30), (0, 1e20), (3e-6, 1e-9)])
def test_the_targets_units_change_nothing(fitted, offset, unit):
    frame, y = table()
    other = regressor().fit(frame, offset + unit * y).predict(frame)
    np.testing.assert_allclose((other - offset) / unit, fitted.predict(frame), atol=0.02)


def test_a_network_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(MemoryError, match="Lower width"):
        regressor(width=10**6).fit(*table())


def test_the_plot_shows_a_columns_effect_under_its_own_name():
    frame, y = table(400)
    frame = frame.rename(columns={"region": "$a^$"})
    estimator = regressor(max_steps=100).fit(frame, y)
    axes = estimator.plot_effect(frame, "$a^$")
    np.testing.assert_allclose(np.diff(axes.lines[0].get_ydata()), 2, atol=0.2)
    assert [label.get_text() for label in axes.get_xticklabels()] == list(EFFECTS)
    axes.figure.canvas.draw()
    slope = np.polyfit(*estimator.plot_effect(frame, "size").lines[0].get_data(), 1)[0]
    assert slope == pytest.approx(1, abs=0.15)
    labels = np.where(y > 0, "_high", "low")
    classifier = EnsemblePatchClassifier(4, width=8, max_steps=20).fit(frame, labels)
    lines = classifier.plot_effect(frame, "day").lines
    np.testing.assert_allclose(lines[0].get_ydata() + lines[1].get_ydata(), 1)
    plt.close("all")


@pytest.mark.parametrize("progress", [True, False])
def test_a_long_fit_shows_a_bar(progress, monkeypatch, capsys):
    monkeypatch.setattr("pyro_empatch.estimators.base._QUIET_SECONDS", 0)
    regressor(max_steps=4, progress=progress).fit(*table())
    assert ("step" in capsys.readouterr().err) == progress


def test_new_rows_with_unseen_and_missing_values(fitted):
    frame, _ = table()
    new = frame[:3].assign(region=["east", None, "north"], rooms=[np.nan, 2, 2], day=pd.NaT)
    assert np.isfinite(fitted.predict_interval(new)).all()
    np.testing.assert_array_equal(fitted.predict(frame.assign(same=-1e6)), fitted.predict(frame))
    np.testing.assert_allclose(fitted.predict(frame[:1]), fitted.predict(frame)[:1])


def test_a_code_is_the_same_category_as_integer_float_or_text():
    frame, y = table()
    codes = frame["rooms"]
    estimator = regressor().fit(frame.assign(rooms=codes.astype("category")), y + codes)
    predictions = [
        estimator.predict(frame.assign(rooms=codes.astype(kind))) for kind in (int, float, str)
    ]
    np.testing.assert_array_equal(predictions, [predictions[0]] * 3)
    with pytest.warns(UserWarning, match="'rooms' is new"):
        assert not np.allclose(predictions[0], estimator.predict(frame.assign(rooms=9)), atol=0.1)


def test_a_table_that_says_nothing_gives_the_targets_own_spread():
    y = np.random.default_rng(0).normal(50, 3, 500)
    mean, std = regressor().fit(np.ones((500, 2)), y).predict(np.ones((1, 2)), return_std=True)
    assert (mean[0], std[0]) == pytest.approx((50, 3), abs=0.5)


def test_weights_count_rows():
    x = np.random.default_rng(0).normal(size=(600, 1))
    y = np.arange(600) % 2
    classifier = EnsemblePatchClassifier(4, width=8, max_steps=100, random_state=0)
    probability = classifier.fit(x, y, sample_weight=np.where(y, 0.75, 0.25)).predict_proba(x)[:, 1]
    assert probability.mean() == pytest.approx(0.75, abs=0.04)
    assert regressor().fit(x, y, np.where(y, 0.75, 0.25)).predict(x).mean() == pytest.approx(
        0.75, abs=0.04
    )


def test_copies_of_rows_do_not_flatter_the_fit():
    frame, y = table(700)
    thrice = regressor(max_steps=200).fit(pd.concat([frame[:100]] * 3), pd.concat([y[:100]] * 3))
    lower, upper = thrice.predict_interval(frame[100:]).T
    assert y[100:].between(lower, upper).mean() > 0.8


def test_equal_rows_of_a_discrete_table_are_separate_observations():
    cells = pd.DataFrame({"class": list("aabb"), "lived": ["yes", "no"] * 2})
    rows = cells.loc[cells.index.repeat([3600, 400, 1000, 3000])]
    estimator = EnsemblePatchClassifier(4, width=8, max_steps=100, random_state=0)
    estimator.fit(rows[["class"]], rows["lived"])
    np.testing.assert_allclose(
        estimator.predict_proba(cells[["class"]][::2])[:, 1], [0.9, 0.25], atol=0.04
    )


def test_a_fit_takes_no_random_number_of_torchs(fitted):
    frame, y = table()
    state = torch.get_rng_state()
    with torch.inference_mode():
        other = regressor(random_state=1).fit(frame, y)
    assert torch.equal(torch.get_rng_state(), state)
    assert not np.allclose(other.predict(frame), fitted.predict(frame), atol=1e-3)


BAD = {
    "'size' holds infinity": lambda f, y: (f.assign(size=np.inf), y),
    "'size' must hold numbers.* 'large'": lambda f, y: (
        f.assign(size=f["size"].astype(object).fillna("large")),
        y,
    ),
    "'region' holds a collection": lambda f, y: (f.assign(region=[[1]] * len(f)), y),
    "several columns named 'size'": lambda f, y: (pd.concat([f, f["size"]], axis=1), y),
    "'price' is missing": lambda f, y: (f, y.where(y > 0)),
    "'region' must hold numbers": lambda f, y: (f, f["region"]),
    "200 rows, but y has 199": lambda f, y: (f, y[1:]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_table_is_named_and_the_last_fit_is_kept(fitted, message):
    frame, y = table()
    before = fitted.predict(frame)
    with pytest.raises((ValueError, TypeError), match=message):
        fitted.fit(*BAD[message](frame, y))
    np.testing.assert_array_equal(fitted.predict(frame), before)


def test_bad_new_rows_are_named(fitted):
    frame, _ = table()
    for message, other in {
        "lacks the column 'rooms'": frame.drop(columns="rooms"),
        "a column 'price'": frame.assign(price=1),
        "'size' must hold numbers": frame.assign(size="large"),
        "'day' must hold dates": frame.assign(day=2020),
    }.items():
        with pytest.raises(ValueError, match=message):
            fitted.predict(other)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [[20] * 40, [500] + [10] * 149], ids=["few", "uneven"])
def test_whole_weights_do_not_narrow_the_intervals(weights):
    random, count = np.random.default_rng(0), len(weights)
    x = random.normal(size=(count + 2000, 6))
    y = x[:, 0] + random.normal(size=len(x))
    estimator = regressor(width=64, max_steps=250).fit(x[:count], y[:count], weights)
    lower, upper = estimator.predict_interval(x[count:]).T
    assert np.mean((lower < y[count:]) & (y[count:] < upper)) > 0.75


def test_a_default_device_changes_nothing(fitted):
    frame, y = table()
    with torch.device("meta"):
        other = regressor().fit(frame, y)
    np.testing.assert_array_equal(other.predict(frame), fitted.predict(frame))


def test_the_mean_of_components_with_their_own_signs_is_refused_as_one_pass():
    estimator = regressor(max_steps=80).set_params(num_components=16).fit(*table())
    with pytest.raises(ValueError, match=r"mean is a poor network.*sample_network"):
        one_pass(estimator.model_, estimator.guide_, estimator.encode(*table()))
