"""Time and memory at a usual size and at ten times that, each in a process of its own.

python -m benchmarks.limits
"""

import argparse
import multiprocessing
import time
import warnings
from functools import partial

import torch

from models import mlp
from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict, to_arviz
from pyro_empatch.prediction import calibrate

from .posteriors.scale import peak_kib
from .results import Results

ROWS, SIZES = 1000, (1000, 10_000)
CALLS = {
    "`predict`, draws": lambda pair, x, y, size: predict(
        *pair, x, num_samples=size, batch_size=ROWS
    ),
    "`to_arviz`, draws": lambda pair, x, y, size: to_arviz(
        *pair, x, y, num_samples=size, batch_size=ROWS
    ),
    "`evaluate`, classes": lambda pair, x, y, _: evaluate(*pair, (x, y)),
    "`calibrate`, classes": lambda pair, x, y, _: calibrate(*pair, (x, y)),
}


def _measure(name: str) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    classes, costs = name.endswith("classes"), {}
    for size in (10, *SIZES):  # The first run pays for the imports.
        x, y = torch.randn(ROWS, 13), torch.randint(size, (ROWS,)) if classes else torch.randn(ROWS)
        model = lift(
            mlp(13, 50, size if classes else 1),
            "categorical" if classes else "normal",
            num_data=ROWS,
        )
        start = time.process_time()
        CALLS[name]((model, EnsemblePatchGuide(model)), x, y, size)
        costs[size] = time.process_time() - start, peak_kib()
    return {
        "seconds": [costs[size][0] for size in SIZES],
        "MiB": [(costs[size][1] - costs[10][1]) / 1024 for size in SIZES],
    }


def measure(name: str) -> dict[str, list[float]]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (name,))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    Results("limits").ensure_all({name: partial(measure, name) for name in CALLS})
