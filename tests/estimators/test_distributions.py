"""What the estimators predict, against the distribution that made the data."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

from pyro_empatch import to_arviz
from pyro_empatch.diagnostics import diagnose
from pyro_empatch.estimators import EnsemblePatchClassifier, EnsemblePatchRegressor

pytestmark = pytest.mark.slow

SMALL = {"width": 32, "max_steps": 200, "random_state": 0}


def truth(x):
    return stats.norm(5000 + 300 * np.sin(2 * x[:, 0]) + 200 * x[:, 1], 40 + 60 * (x[:, 1] > 0))


@pytest.fixture(scope="module")
def problem():
    x = np.random.default_rng(0).normal(size=(6000, 3))
    y = truth(x).rvs(random_state=1)
    return EnsemblePatchRegressor(**SMALL).fit(x[:2000], y[:2000]), x[2000:], y[2000:]


def test_it_finds_the_mean_and_the_noise(problem):
    estimator, x, y = problem
    assert estimator.log_prob(x, y).mean() == pytest.approx(truth(x).logpdf(y).mean(), abs=0.15)
    mean, std = estimator.predict(x, return_std=True)
    assert np.median(abs(mean - truth(x).mean())) < 15
    assert np.median(std / truth(x).std()) == pytest.approx(1, abs=0.12)
    for prob in (0.5, 0.9):
        lower, upper = estimator.predict_interval(x, prob).T
        assert np.mean((lower < y) & (y < upper)) == pytest.approx(prob, abs=0.03)


def test_density_interval_moments_and_draws_are_of_one_distribution(problem):
    estimator, row = problem[0], problem[1][:1]
    (mean,), (std,) = estimator.predict(row, return_std=True)
    grid = np.linspace(mean - 40 * std, mean + 40 * std, 8001)
    density = np.exp(estimator.log_prob(row.repeat(len(grid), 0), grid))
    below = integrate.cumulative_trapezoid(density, grid, initial=0)
    ends = estimator.predict_interval(row, 0.8)[0]
    np.testing.assert_allclose(np.interp([*ends, grid[-1]], grid, below), [0.1, 0.9, 1], atol=1e-4)
    assert integrate.trapezoid(density * (grid - mean) ** 2, grid) == pytest.approx(
        std**2, rel=0.03
    )
    draws = estimator.sample(row, 1500, random_state=0)
    assert draws.shape == (1, 1500)
    assert stats.kstest(draws[0], lambda y: np.interp(y, grid, below)).pvalue > 0.01


def test_quantiles_agree_with_the_intervals(problem):
    estimator, x = problem[0], problem[1][:50]
    quantiles = estimator.predict_quantiles(x, [0.1, 0.5, 0.9])
    np.testing.assert_allclose(quantiles[:, ::2], estimator.predict_interval(x, 0.8))
    np.testing.assert_allclose(quantiles[:, 1], estimator.predict(x), atol=15)


def test_intervals_hold_where_no_tail_fits():
    random = np.random.default_rng(0)
    x = random.normal(size=(12_000, 1))
    y = x[:, 0] + random.uniform(-1, 1, len(x))
    estimator = EnsemblePatchRegressor(**SMALL | {"max_steps": 90}).fit(x[:8000], y[:8000])
    lower, upper = estimator.predict_interval(x[8000:]).T
    assert np.mean((lower < y[8000:]) & (y[8000:] < upper)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.filterwarnings("ignore:.*az.loo")
def test_the_model_and_guide_open_in_arviz_and_diagnose(problem):
    estimator, x, y = problem
    arguments = estimator.encode(x[:50], y[:50])
    data = to_arviz(estimator.model_, estimator.guide_, *arguments, num_samples=16)
    log_probs = data["log_likelihood"]["obs"].values[0]
    gaps = special.logsumexp(log_probs, 0, 1 / 16) - estimator.log_prob(x[:50], y[:50])
    assert abs(gaps).max() < 1e-3
    assert "disagreement" in str(diagnose(estimator.model_, estimator.guide_, arguments)).lower()


def test_several_targets_keep_their_own_units_and_names():
    random = np.random.default_rng(0)
    x = random.normal(size=(2500, 2))
    y = pd.DataFrame(x + random.normal(size=x.shape) * [0.1, 1], columns=["a", "b"]) * [1e-4, 1e6]
    estimator = EnsemblePatchRegressor(**SMALL).fit(x[:1000], y[:1000])
    x, y = x[1000:], y[1000:]
    np.testing.assert_allclose(np.median(estimator.predict(x, True)[1], 0), [1e-5, 1e6], rtol=0.2)
    ends = estimator.predict_interval(x)
    np.testing.assert_allclose(((ends[..., 0] < y) & (y < ends[..., 1])).mean(), 0.9, atol=0.04)
    np.testing.assert_array_equal(estimator.log_prob(x, y[["b", "a"]]), estimator.log_prob(x, y))
    assert estimator.sample(x[:4], 3).shape == (4, 2, 3)


def test_grades_get_no_spikes():
    x = np.random.default_rng(0).normal(size=(300, 1))
    grades = (x[:, 0] > 0).astype(int)
    estimator = EnsemblePatchRegressor(**SMALL | {"max_steps": 100}).fit(x, grades)
    assert 0.2 < estimator.log_prob(x, grades).max() <= stats.norm.logpdf(0, 0, 12**-0.5)


def test_class_probabilities_and_text_labels():
    random, names = np.random.default_rng(0), np.array(["ash", "elm", "oak"])
    x = random.normal(size=(3000, 3))
    labels = names[(2 * x + random.gumbel(size=x.shape)).argmax(1)]
    estimator = EnsemblePatchClassifier(**SMALL).fit(
        x[:1500], pd.Series(labels[:1500], dtype="category")
    )
    x, labels = x[1500:], labels[1500:]
    probabilities = estimator.predict_proba(x)
    assert abs(probabilities - special.softmax(2 * x, 1)).mean() < 0.03
    np.testing.assert_allclose(
        np.exp(estimator.log_prob(x, labels)), probabilities[labels[:, None] == names]
    )
    shares = (estimator.sample(x[:2], 1000)[..., None] == names).mean(1)
    np.testing.assert_allclose(shares, probabilities[:2], atol=0.05)
    with pytest.raises(ValueError, match="label 'yew'"):
        estimator.log_prob(x[:1], ["yew"])


def test_several_labels_with_their_own_classes():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = pd.DataFrame(
        {"sign": np.where(x[:, 0] > 0, "+", "-"), "third": np.digitize(x[:, 1], [-0.5, 0.5])}
    )
    estimator = EnsemblePatchClassifier(**SMALL | {"max_steps": 100}).fit(x, y)
    assert (estimator.predict(x) == y.to_numpy()).mean() > 0.95
    for probabilities, count in zip(estimator.predict_proba(x), (2, 3), strict=True):
        assert probabilities.shape == (400, count)
        np.testing.assert_allclose(probabilities.sum(1), 1)
