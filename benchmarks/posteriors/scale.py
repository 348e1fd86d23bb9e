"""Time and memory as the latents or the rows grow, each size in a process of its own."""

import multiprocessing
import re
from pathlib import Path
from typing import Any

import pyro
import torch

from .methods import ours
from .models import Case, correlated_data, grouped, grouped_data, logistic, pyro_backend
from .reference import distance, guide_draws, reference_of

SIZES = {
    "500 latents": (495, 2500),
    "5,000 latents": (4995, 25_000),
    "10,000 rows": (None, 10_000),
    "100,000 rows": (None, 100_000),
}


def peak_kib() -> int:
    """This process's own, where ``getrusage`` would start from its parent's."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(name: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    groups, rows = SIZES[name]
    if groups is None:
        data = correlated_data(rows, 20, binary=True)
        case = Case(lambda b: logistic(b, data), ("w",))
    else:
        data = grouped_data(groups, rows)
        case = Case(lambda b: grouped(b, data), ("mu", "tau", "beta", "sigma", "a"))
    model, before = case.build(pyro_backend()), peak_kib()
    guide, seconds = ours(model)
    grown = (peak_kib() - before) / 1024
    found = {"seconds": seconds, "MiB": grown, "converged": "not" not in guide.summary()}
    if name in ("500 latents", "5,000 latents", "10,000 rows"):
        draws = guide_draws(model, guide, case.sites, 4000)
        found["distance"] = distance(draws, case, reference_of(name, case, 3000, 0.8))
    return found


def measure(name: str) -> dict[str, Any]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (name,))
