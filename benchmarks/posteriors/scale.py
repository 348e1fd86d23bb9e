"""Time and memory as the latents, rows or components grow, each size in a process of its own."""

import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyro
import torch

from pyro_empatch import EnsemblePatchGuide, fit

from .models import Case, correlated_data, grouped, grouped_data, logistic, pyro_backend

SIZES = {
    "500 latents": (495, 2500, 64),
    "5,000 latents": (4995, 25_000, 64),
    "10,000 rows": (None, 10_000, 64),
    "100,000 rows": (None, 100_000, 64),
    "50 components": (30, 150, 50),
    "500 components": (30, 150, 500),
}


def costly_cases() -> dict[str, Case]:
    data = correlated_data(30_000, 20, binary=True)
    return {"logistic, 30,000 rows": Case(lambda b: logistic(b, data), ("w",))}


def fitted(model: Callable[[], object], count: int = 64) -> tuple[EnsemblePatchGuide, float]:
    guide, start = EnsemblePatchGuide.posterior(model, count), time.process_time()
    fit(model, guide)
    return guide, time.process_time() - start


def peak_kib() -> int:
    """This process's own, where ``getrusage`` would start from its parent's."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(name: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    groups, rows, count = SIZES[name]
    if groups is None:
        data = correlated_data(rows, 20, binary=True)
        case = Case(lambda b: logistic(b, data), ("w",))
    else:
        data = grouped_data(groups, rows)
        case = Case(lambda b: grouped(b, data), ("mu", "tau", "beta", "sigma", "a"))
    model, before = case.build(pyro_backend()), peak_kib()
    guide, seconds = fitted(model, count)
    grown = (peak_kib() - before) / 1024
    return {"seconds": seconds, "MiB": grown, "converged": "not" not in guide.summary()}


def measure(name: str) -> dict[str, Any]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (name,))
