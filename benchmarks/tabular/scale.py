"""Time and memory on simulated tables that are long or wide."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_friedman1
from sklearn.metrics import r2_score
from threadpoolctl import threadpool_limits

from pyro_empatch.estimators import EnsemblePatchRegressor

from .mixed_data import Split, Table
from .mixed_methods import catboost

_NEW, _COMPARED = 2000, 10_000
Made = tuple[pd.DataFrame, np.ndarray]


def clinics(rows: int, levels: int) -> Made:
    """A clinic's own effect, a dose that saturates, a weekend and a season."""
    random = np.random.default_rng(0)
    clinic, dose = random.integers(levels, size=rows), random.gamma(2, 10, rows)
    date = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(1095, size=rows), "D")
    y = random.normal(size=levels)[clinic] + 3 * dose / (dose + 10) + (date.day_of_week > 4)
    y = y + 0.5 * np.sin(date.day_of_year / 58.1) + random.normal(size=rows)
    names = np.array([f"c{level}" for level in range(levels)], dtype=object)
    return pd.DataFrame({"clinic": names[clinic], "dose": dose, "date": date}), np.array(y)


def friedman(rows: int) -> Made:
    x, y = make_friedman1(rows, noise=1.0, random_state=0)
    return pd.DataFrame(x), y


def factors(rows: int, columns: int) -> Made:
    """Noisy views of five factors, two of which make the target."""
    random = np.random.default_rng(0)
    hidden = random.standard_normal((rows, 5), np.float32)
    x = random.standard_normal((rows, columns), np.float32)
    x += hidden @ random.standard_normal((5, columns), np.float32) / 3
    return pd.DataFrame(x), hidden[:, 0] + np.sin(hidden[:, 1]) + 0.3 * random.normal(size=rows)


CASES: dict[str, tuple[int, Callable[[int], Made]]] = {
    "Friedman/10000": (10_000, friedman),
    "Clinics/10000": (10_000, partial(clinics, levels=300)),
    "Clinics/100000": (100_000, partial(clinics, levels=10_000)),
    "Clinics/1000000": (1_000_000, partial(clinics, levels=100_000)),
    "Factors/3000": (1000, partial(factors, columns=3000)),
    "Factors/30000": (1000, partial(factors, columns=30_000)),
}


def measure(case: str) -> dict[str, Any]:
    """The processor's seconds in ``fit``, and the process's peak memory by its end."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    rows, make = CASES[case]
    frame, y = make(rows + _NEW)
    table = Table(("", ""), "y", "real", date="date" if "date" in frame else None)
    split = Split(table, frame[:rows], y[:rows], frame[rows:], y[rows:])
    EnsemblePatchRegressor(max_steps=1).fit(np.eye(9), np.arange(9))  # Torch's late imports.
    start = time.process_time()
    estimator = EnsemblePatchRegressor(progress=False, random_state=0).fit(split.x, split.y)
    measured: dict[str, Any] = {"seconds": time.process_time() - start}
    measured["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    measured |= {"table": case.partition("/")[0], "rows": rows, "columns": frame.shape[1]}
    measured["levels"] = split.x["clinic"].nunique() if "clinic" in frame else 0
    lower, upper = estimator.predict_interval(split.new).T
    measured["coverage"] = np.mean((lower <= split.wanted) & (split.wanted <= upper))
    measured["r2"] = estimator.score(split.new, split.wanted)
    if rows == _COMPARED:
        start, mean = time.process_time(), catboost(split, 0).mean
        measured["catboost"] = {
            "seconds": time.process_time() - start,
            "r2": r2_score(y[rows:], mean),
        }
    return measured


def in_a_process(case: str) -> dict[str, Any]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, (case,))
