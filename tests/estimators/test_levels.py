"""Many levels, groups and time, against the model that made the data."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import stats
from sklearn.model_selection import GroupKFold, cross_validate

from pyro_empatch.estimators import EnsemblePatchClassifier, EnsemblePatchRegressor
from pyro_empatch.estimators.pooling import pool

SMALL = {"width": 32, "depth": 2, "max_steps": 100, "random_state": 0}


def coverage(estimator, frame, y):
    lower, upper = estimator.predict_interval(frame).T
    return np.mean((lower <= y) & (y <= upper))


def test_effects_are_those_of_the_mixed_model():
    random = np.random.default_rng(0)
    codes, x = random.integers([400, 30], size=(3000, 2)), random.normal(size=(3000, 1))
    effects = random.normal(0, 0.7, 400), random.normal(0, 2, 30)
    y = 5 + x[:, 0] + effects[0][codes[:, 0]] + effects[1][codes[:, 1]] + random.normal(size=3000)
    pooled, _ = pool(x, codes, [400, 30], y[:, None], np.ones(3000))
    for own, truth in zip(pooled, effects, strict=True):
        assert own.variance[0] == pytest.approx(truth.var(), rel=0.15)
    design = np.column_stack([np.ones(3000), x, np.eye(400)[codes[:, 0]], np.eye(30)[codes[:, 1]]])
    precision = np.diag([0, 0, *[1 / 0.49] * 400, *[1 / 4] * 30])
    exact = np.linalg.solve(design.T @ design + precision, design.T @ y)
    np.testing.assert_allclose(pooled[0].effects[:, 0], [*exact[2:402], 0], atol=0.08)


def shops(rows, count, seed, first=0):
    random = np.random.default_rng(seed)
    shop, dose = first + random.integers(count, size=rows), random.normal(size=rows)
    y = np.random.default_rng(99).normal(size=5000)[shop] + dose + 0.3 * random.normal(size=rows)
    return pd.DataFrame({"shop": [f"s{number}" for number in shop], "dose": dose}), y


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
def test_known_levels_are_learned_and_unseen_ones_are_pooled_and_doubted(grouped):
    (frame, y), known, new = shops(4000, 300, 0), shops(1500, 300, 1), shops(1500, 2000, 2, 300)
    estimator = EnsemblePatchRegressor(**SMALL)
    estimator.fit(frame, y, groups=frame["shop"] if grouped else None)
    assert estimator.score(*known) > 0.93
    assert coverage(estimator, *known) == pytest.approx(0.9, abs=0.03)
    frame, y = pd.concat([new[0], known[0][:1]]), np.append(new[1], known[1][0])
    mean, std = estimator.predict(frame, return_std=True)
    assert abs(mean - frame["dose"]).median() < 0.15
    assert np.median(std) == pytest.approx(1.09**0.5, rel=0.15)
    assert coverage(estimator, frame, y) == pytest.approx(0.9, abs=0.04)


@pytest.mark.slow
def test_shops_that_are_numbered_are_levels_too():
    (frame, y), (new, wanted) = shops(4000, 600, 0), shops(1000, 600, 1)
    frame, new = (f.assign(shop=f["shop"].str[1:].astype(int)) for f in (frame, new))
    assert EnsemblePatchRegressor(**SMALL).fit(frame, y).score(new, wanted) > 0.9


@pytest.mark.slow
def test_a_classifier_learns_levels_and_names_a_column_of_new_ones():
    (frame, y), (new, wanted) = shops(4000, 300, 0), shops(1000, 300, 1)
    estimator = EnsemblePatchClassifier(**SMALL).fit(frame, y > 0)
    assert estimator.score(new, wanted > 0) > 0.86  # The dose alone gives 0.74.
    with pytest.warns(UserWarning, match="Every value of the column 'shop' is new"):
        doubted = estimator.predict_proba(new.assign(shop="other"))
    assert doubted.max(1).mean() == pytest.approx(0.75, abs=0.07)


@pytest.mark.slow
def test_groups_that_the_inputs_give_away_do_not_narrow_the_intervals():
    random = np.random.default_rng(0)
    patient = np.arange(700).repeat(8)
    x = random.normal(size=(700, 4))[patient] + 0.01 * random.normal(size=(5600, 4))
    y = x[:, 0] + random.normal(size=700)[patient] + 0.1 * random.normal(size=5600)
    estimator = EnsemblePatchRegressor(**SMALL | {"max_steps": 720})
    estimator.fit(x[:1600], y[:1600], groups=patient[:1600])
    assert coverage(estimator, x[1600:], y[1600:]) == pytest.approx(0.9, abs=0.05)


def test_groups_are_routed_and_checked():
    frame, y = shops(60, 2, 0)
    estimator = EnsemblePatchRegressor(2, width=4, max_steps=2)
    options = {"cv": GroupKFold(2), "params": {"groups": frame["shop"]}, "error_score": "raise"}
    with (
        sklearn.config_context(enable_metadata_routing=True),
        pytest.raises(ValueError, match="only one group"),  # It has come through.
    ):
        cross_validate(estimator, frame, y, **options)
    with pytest.raises(ValueError, match=r"groups has shape \(5,\)"):
        estimator.fit(frame, y, groups=range(5))


@pytest.mark.slow
def test_a_forecast_follows_the_trend_the_season_the_weekday_and_the_hour():
    random = np.random.default_rng(0)
    at = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 28_000, 5000), "h")
    mean = (at - at.min()).days / 500 + np.sin(at.day_of_year / 58.1) + (at.day_of_week > 4)
    mean = np.array(mean + ((at.hour > 8) & (at.hour < 18)))
    frame, y, past = pd.DataFrame({"at": at}), mean + 0.3 * random.normal(size=5000), at.year < 2023
    estimator = EnsemblePatchRegressor(validation="latest", **SMALL | {"max_steps": 200})
    estimator.fit(frame[past], y[past])
    assert abs(estimator.predict(frame[~past]) - mean[~past]).mean() < 0.15  # It varies by 0.7.
    assert coverage(estimator, frame[~past], y[~past]) == pytest.approx(0.9, abs=0.07)
    with pytest.raises(ValueError, match="Say with time="):
        estimator.fit(frame.assign(other=at), y)


@pytest.mark.slow
def test_a_random_walks_band_grows_and_its_draws_are_paths():
    days, covered, growth = pd.DataFrame({"day": pd.date_range("2020", periods=240)}), [], []
    for seed in range(6):
        y = np.random.default_rng(seed).normal(size=240).cumsum()
        estimator = EnsemblePatchRegressor(validation="latest", **SMALL).fit(days[:200], y[:200])
        covered.append(coverage(estimator, days[200:], y[200:]))
        paths = estimator.sample(days[200:], 2000)
        growth.append(paths[-1].std() / paths[0].std())
        assert np.corrcoef(paths[-2:])[0, 1] > 0.3
        ends = np.quantile(paths[-1], [0.05, 0.95])
        np.testing.assert_allclose(
            ends, estimator.predict_interval(days[-1:])[0], atol=np.ptp(ends) / 10
        )
    assert np.mean(covered) > 0.8 and np.median(growth) > 1.5


@pytest.mark.slow
def test_few_groups_cover_new_ones_as_students_interval_does():
    (new, wanted), ours, exact = shops(3000, 2000, 9, 2000), [], []
    for seed in range(6):
        frame, y = shops(800, 80, seed, 100 * seed)
        estimator = EnsemblePatchRegressor(**SMALL).fit(frame, y, groups=frame["shop"])
        ours.append(coverage(estimator, new, wanted))
        left = y - frame["dose"]
        ends = stats.t.interval(0.9, 79, left.mean(), left.std() * (1 + 1 / 80) ** 0.5)
        exact.append((wanted - new["dose"]).between(*ends).mean())
    assert np.mean(ours) == pytest.approx(np.mean(exact), abs=0.025)
