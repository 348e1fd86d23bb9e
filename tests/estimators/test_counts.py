"""Counts, positive targets and wild ones, against SciPy and the distribution that made them."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from pyro_empatch import export, predict, to_arviz
from pyro_empatch.estimators import EnsemblePatchRegressor
from pyro_empatch.estimators.distributions import Count, Positive, interval, quantile
from pyro_empatch.prediction import Conformal

SMALL = {"width": 32, "depth": 2, "max_steps": 100, "random_state": 0}


def made(kind, size, spread, zero=0.0, power=1.0):
    return kind(
        *(torch.tensor([[value]], dtype=torch.float64) for value in (size, spread, zero, power))
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (made(Count, 6, 0.5), stats.nbinom(4, 0.4)),
        (made(Count, 2e6, 0.1), stats.nbinom(100, 100 / (2e6 + 100))),
        (made(Positive, 6, 0.5), stats.gamma(4, scale=1.5)),
        (made(Positive, 272, 0.5, power=2), stats.gengamma(16, 0.5)),
    ],
)
def test_a_distribution_is_scipys(ours, theirs):
    assert (ours.mean.item(), ours.variance.item()) == pytest.approx(theirs.stats())
    for level in (0.01, 0.5, 0.95):
        value = quantile(ours, level)
        assert value.item() == pytest.approx(theirs.ppf(level))
        density = theirs.logpmf if isinstance(ours, Count) else theirs.logpdf
        assert ours.log_prob(value).item() == pytest.approx(density(value.item()))
    assert ours.sample((20_000,)).std() == pytest.approx(theirs.std(), rel=0.05)


@pytest.mark.parametrize("kind", [Count, Positive])
def test_many_zeros_leave_the_interval_at_its_probability(kind):
    distribution = made(kind, 40, 0.5, zero=0.6)
    draws, (lower, upper) = distribution.sample((40_000,)), interval(distribution, 0.9)
    assert lower == 0 and (draws <= upper).double().mean() == pytest.approx(0.9, abs=0.01)
    assert distribution.log_prob(0 * lower).exp() == pytest.approx(0.6, abs=1e-3)
    assert draws.var() == pytest.approx(distribution.variance.item(), rel=0.05)


def policies(kind, rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"risk": random.normal(size=rows), "days": random.uniform(10, 365, rows)})
    mean = frame["days"] / 20 * np.exp(0.6 * frame["risk"])
    y = mean * random.gamma(4, 0.25, rows) * (random.random(rows) < 0.7) / 0.7
    return frame, pd.Series(random.poisson(y)) if kind == "count" else y, mean


@pytest.fixture(scope="module", params=["count", "positive"])
def insured(request):
    estimator = EnsemblePatchRegressor(distribution=request.param, exposure="days", **SMALL)
    return estimator.fit(*policies(request.param, 4000, 0)[:2]), *policies(request.param, 2000, 1)


@pytest.mark.slow
def test_the_mean_follows_the_exposure_and_intervals_hold_within_the_support(insured):
    estimator, frame, y, mean = insured
    predicted, (lower, upper) = estimator.predict(frame), estimator.predict_interval(frame).T
    assert np.median(abs(predicted / mean - 1)) < 0.1
    np.testing.assert_allclose(
        estimator.predict(frame.assign(days=2 * frame["days"])), 2 * predicted
    )
    assert lower.min() == 0 and y.between(lower, upper).mean() == pytest.approx(0.9, abs=0.035)
    draws = estimator.sample(frame[:3], 4000)
    assert (draws == 0).mean() == pytest.approx(0.3, abs=0.1)
    assert (draws % 1 == 0).all() == (estimator.distribution == "count")
    np.testing.assert_allclose(
        estimator.predict_quantiles(frame[:3], [0.1, 0.8]),
        np.quantile(draws, [0.1, 0.8], axis=1).T,
        rtol=0.1,
        atol=1,
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_opens_in_arviz_and_exports_to_onnx(insured, tmp_path):
    estimator, frame, y, _ = insured
    pair = estimator.model_, estimator.guide_
    data = to_arviz(*pair, *estimator.encode(frame[:9], y[:9]), num_samples=8)
    assert np.isfinite(data["log_likelihood"]["obs"].values).all()
    assert_exports(estimator, frame[:9], tmp_path)


def assert_exports(estimator, frame, folder):
    runtime = pytest.importorskip("onnxruntime")
    served, (x,) = export(estimator.model_, estimator.guide_), estimator.encode(frame)
    program = torch.export.export(served, (x[:2],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.onnx.export(program, verbose=False).save(folder / "served.onnx")
    session = runtime.InferenceSession(str(folder / "served.onnx"))
    mean, variance, _ = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose([mean, variance**0.5], estimator.predict(frame, True), rtol=1e-4)


def line(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2))
    return x, 200 + 3 * x[:, 0] + random.normal(0, 0.5, rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_model_is_in_the_targets_units_for_conformal_and_onnx(tmp_path):
    estimator, (held, y_held), (new, y) = (
        EnsemblePatchRegressor(**SMALL),
        line(500, 1),
        line(900, 2),
    )
    estimator.fit(*line(300, 0))
    held, prediction = (
        predict(estimator.model_, estimator.guide_, *estimator.encode(x)) for x in (held, new)
    )
    lower, upper = (end.numpy() for end in Conformal(held, y_held).interval(prediction))
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.04)
    assert np.median(upper - lower) == pytest.approx(1.645, rel=0.2)
    assert_exports(estimator, new[:9], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["real", "positive"])
def test_wild_targets_are_named_and_odd_ones_widen_no_other_interval(distribution):
    x, y = line(600, 0)
    y[[7, 70]], y[[1, 2, 3]] = 99_999, [225, 180, 230]
    with pytest.warns(UserWarning, match="extreme value.* no input explains"):
        estimator = EnsemblePatchRegressor(distribution=distribution, **SMALL).fit(x, y)
    assert np.median(np.diff(estimator.predict_interval(line(300, 1)[0]))) < 1.645 * 1.3
    assert estimator.predict(x).mean() == pytest.approx(y.mean(), rel=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The target 'y' has")
@pytest.mark.parametrize("distribution", ["real", "positive"])
def test_the_mean_claim_counts_every_zero_and_every_large_claim(distribution):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": random.integers(18, 80, 4000), "car": random.integers(9, size=4000)}
    )
    y = (random.random(4000) < 0.1) * random.lognormal(7, 1.2, 4000)
    estimator = EnsemblePatchRegressor(distribution=distribution, **SMALL)
    told = pytest.warns(UserWarning, match="mostly 0.*distribution='positive'")
    with told if distribution == "real" else nullcontext():
        estimator.fit(frame, y)
    assert estimator.predict(frame).mean() == pytest.approx(y.mean(), rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("distribution", "grouped"), [("count", 0), ("positive", 0), ("real", 1)])
def test_every_kind_of_fit_widens_away_from_the_data(distribution, grouped):
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 3))
    y = random.poisson(30 * np.exp(0.2 * np.tanh(x[:, 0]))) + 0.5 * (distribution == "positive")
    estimator = EnsemblePatchRegressor(distribution=distribution, **SMALL)
    estimator.fit(x, y, groups=np.arange(500) // 5 if grouped else None)
    near, far = (np.median(estimator.predict(rows, return_std=True)[1]) for rows in (x, 30 * x))
    assert far > 2 * near


def test_large_targets_that_an_input_explains_are_kept():
    x, y = line(400, 0)
    x[:6, 1], y[:6] = 9, 5000
    estimator = EnsemblePatchRegressor(4, **SMALL | {"max_steps": 400}).fit(x, y)
    assert estimator.predict(x[:6]) == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"distribution": "count"}, [1, 2.5, 3], "'y' is 2.5 in row 1"),
        ({"distribution": "positive"}, [1, 2, -3], "'y' is -3 in row 2"),
        ({"distribution": "count"}, [0, 0, 0], "0 in every row"),
        ({"distribution": "poisson"}, [1, 2, 3], "distribution must be in"),
        ({"exposure": "days"}, [1, 2, 3], "An exposure needs"),
        ({"distribution": "count", "exposure": "day"}, [1, 2, 3], "must name a column"),
        ({"distribution": "count", "exposure": "days"}, [1, 2, 3], "'days' must be above 0"),
        ({}, ["1,200", "3,400", "5,000"], "may have decimals or thousands"),
    ],
)
def test_what_is_ruled_out_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        EnsemblePatchRegressor(**options).fit(pd.DataFrame({"days": [0, 1, 2]}), y)
