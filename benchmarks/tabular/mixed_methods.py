"""The estimators and four kinds of boosting, each with its defaults, on a table with mixed columns.

A method returns means or class probabilities, and quantiles at ``LEVELS`` if it has them.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit
from sklearn.preprocessing import OrdinalEncoder, TargetEncoder

from pyro_empatch.estimators import EnsemblePatchClassifier, EnsemblePatchRegressor

from .mixed_data import Split

LEVELS = np.linspace(0.05, 0.95, 10)


class Forecast(NamedTuple):
    """``interval`` is at 90%. By default it lies between the first and the last quantile."""

    mean: np.ndarray | None
    quantiles: np.ndarray | None = None
    interval: np.ndarray | None = None
    seconds: float | None = None


def ours(split: Split, seed: int, *, told: bool = True) -> Forecast:
    """``told`` says whether it is given the target's kind."""
    table, x, y, new, _ = split
    if table.kind == "classes":
        estimator = EnsemblePatchClassifier(progress=False, random_state=seed).fit(x, y)
        return Forecast(estimator.predict_proba(new))
    start = time.process_time()
    estimator = EnsemblePatchRegressor(
        distribution=table.kind if told else "real",
        validation="latest" if table.ahead else "random",
        progress=False,
        random_state=seed,
    ).fit(x, y, groups=x[table.group] if table.group else None)
    mean, seconds = estimator.predict(new), time.process_time() - start
    return Forecast(
        mean, estimator.predict_quantiles(new, LEVELS), estimator.predict_interval(new), seconds
    )


def _with_date_parts(split: Split) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The training rows, the new rows, and the names of their columns of text."""
    both, name = pd.concat([split.x, split.new]), split.table.date
    if name:
        dates = both.pop(name)
        both["trend"] = (dates - dates.min()).dt.total_seconds()
        both["weekday"], both["season"] = dates.dt.day_of_week, dates.dt.day_of_year
        both["hour"] = dates.dt.hour
    texts = list(both.select_dtypes(exclude=["number", "bool"]))
    both[texts] = both[texts].fillna("missing")
    return both.iloc[: len(split.x)], both.iloc[len(split.x) :], texts


def _encoded(split: Split, most: int = 255) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Numbers, and which of them are codes. Text with over ``most`` levels is target-encoded."""
    x, new, texts = _with_date_parts(split)
    few = [name for name in texts if x[name].nunique() <= most]
    kind = "binary" if split.table.kind == "classes" else "continuous"
    encoder = make_column_transformer(
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan), few),
        (TargetEncoder(target_type=kind), [name for name in texts if name not in few]),
        remainder="passthrough",
    )
    return encoder.fit_transform(x, split.y), encoder.transform(new), list(range(len(few)))


def catboost(split: Split, seed: int) -> Forecast:
    from catboost import CatBoostClassifier, CatBoostRegressor

    x, new, texts = _with_date_parts(split)
    options = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "random_seed": seed}
    if split.table.kind == "classes":
        return Forecast(CatBoostClassifier(**options).fit(x, split.y, texts).predict_proba(new))
    return Forecast(CatBoostRegressor(**options).fit(x, split.y, texts).predict(new))


def histogram(split: Split, seed: int, *, told: bool = False) -> Forecast:
    """``told`` gives it the loss that suits a count or a price."""
    x, new, codes = _encoded(split)
    options = {"categorical_features": codes or None, "random_state": seed}
    if split.table.kind == "classes":
        model = HistGradientBoostingClassifier(**options)
        return Forecast(model.fit(x, split.y).predict_proba(new))
    if told:
        options["loss"] = "poisson" if split.table.kind == "count" else "gamma"
    return Forecast(HistGradientBoostingRegressor(**options).fit(x, split.y).predict(new))


def ngboost(split: Split, seed: int) -> Forecast:
    """A normal, or for prices a log-normal."""
    from ngboost import NGBClassifier, NGBRegressor, distns

    x, new, _ = _encoded(split, 0)
    imputer = SimpleImputer(strategy="median", add_indicator=True).fit(x)
    x, new, options = imputer.transform(x), imputer.transform(new), {"random_state": seed}
    if split.table.kind == "classes":
        labels = np.unique(split.y, return_inverse=True)[1]
        return Forecast(NGBClassifier(verbose=False, **options).fit(x, labels).predict_proba(new))
    family = distns.LogNormal if split.table.kind == "positive" else distns.Normal
    predictive = NGBRegressor(family, verbose=False, **options).fit(x, split.y).pred_dist(new).dist
    return Forecast(predictive.mean(), _supported(split, predictive.ppf(LEVELS[:, None]).T))


def quantile_boosting(split: Split, seed: int) -> Forecast:
    """One model a level, shifted to hold that level on a fifth that is cut as the test rows are."""
    (x, new, codes), y, table = _encoded(split), split.y.to_numpy(), split.table
    if table.ahead:
        train, held = np.split(np.arange(len(y)), [len(y) * 4 // 5])
    else:
        splitter = (GroupShuffleSplit if table.group else ShuffleSplit)(
            1, test_size=0.2, random_state=seed
        )
        train, held = next(splitter.split(x, groups=split.x[table.group] if table.group else None))
    by_level = []
    for level in LEVELS:
        model = HistGradientBoostingRegressor(
            "quantile", quantile=level, categorical_features=codes or None, random_state=seed
        ).fit(x[train], y[train])
        by_level.append(model.predict(new) + np.quantile(y[held] - model.predict(x[held]), level))
    return Forecast(None, _supported(split, np.sort(by_level, 0).T))


def _supported(split: Split, quantiles: np.ndarray) -> np.ndarray:
    quantiles = quantiles if split.table.kind == "real" else quantiles.clip(0)
    return quantiles.round() if split.table.kind == "count" else quantiles


METHODS: dict[str, Callable[[Split, int], Forecast]] = {
    "Ours": ours,
    "Ours, untold": partial(ours, told=False),
    "CatBoost": catboost,
    "HistGradientBoosting": histogram,
    "HistGradientBoosting, told": partial(histogram, told=True),
    "NGBoost": ngboost,
    "Quantile boosting": quantile_boosting,
}


def applies(method: str, kind: str) -> bool:
    if method.endswith("told"):
        return kind in ("positive", "count")
    return kind != "classes" or method != "Quantile boosting"


def scored(method: str, split: Split, seed: int) -> dict[str, float]:
    """``error`` is the RMSE or the log loss. The CRPS is twice the mean pinball loss."""
    np.random.seed(seed)  # TargetEncoder's folds.
    start, y = time.process_time(), split.wanted.to_numpy()
    mean, quantiles, interval, seconds = METHODS[method](split, seed)
    scores = {"seconds": seconds or time.process_time() - start}
    if split.table.kind == "classes":
        return scores | {"error": log_loss(y, mean)}
    if mean is not None:
        scores["error"] = np.mean((mean - y) ** 2) ** 0.5
    if quantiles is not None:
        gaps = y[:, None] - quantiles
        lower, upper = (quantiles[:, [0, -1]] if interval is None else interval).T
        scores["crps"] = 2 * np.maximum(LEVELS * gaps, (LEVELS - 1) * gaps).mean()
        scores["coverage"] = np.mean((lower <= y) & (y <= upper))
    return scores
