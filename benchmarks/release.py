"""This checkout's time as a multiple of a release's, in one run. Run it on a quiet machine.

python -m benchmarks.release 016743c
"""

import argparse
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO

import pyro_empatch

from .results import Results
from .speed import CASES, MLP, RESNET_8, SMALL_18, Task, make_data, take_turns

WORK = ("fit", "DirectLoss", "SVI", "predict")
NETWORKS = {MLP: 41, RESNET_8: 21, SMALL_18: 9, "ResNet-110, 32 px, batch 32": 9}


def import_release(commit: str, folder: str) -> ModuleType:
    """The package as it was at ``commit``, under another name."""
    archive = subprocess.check_output(["git", "archive", f"{commit}:pyro_empatch"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(Path(folder, "released"), filter="data")
    sys.path.insert(0, folder)
    return importlib.import_module("released")


def task(package: ModuleType, case: str, work: str) -> Task:
    build, (size, *_), steps, _ = CASES[case]
    torch.manual_seed(0)
    x, y = make_data(case, steps + 1)
    model = package.lift(build(), "categorical", num_data=len(x))
    guide, batch = package.EnsemblePatchGuide(model), (x[:size], y[:size])
    loss = package.training.DirectLoss(model, guide)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-4, fused=True)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-4}), Trace_ELBO())

    def own_step() -> None:
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()

    options = {"epochs": 1, "lr": 1e-4, "batch_size": size, "progress": False}
    return {
        "fit": partial(package.fit, model, guide, (x, y), **options),
        "DirectLoss": lambda: [own_step() for _ in range(steps)],
        "SVI": lambda: [svi.step(*batch) for _ in range(steps // 4 + 1)],
        "predict": lambda: [
            package.predict(model, guide, batch[0], num_samples=5) for _ in range(steps // 10 + 1)
        ],
    }[work]


def measure(released: ModuleType, case: str, work: str) -> dict[str, Any]:
    tasks = {}
    for name, package in {"release": released, "now": pyro_empatch}.items():
        pyro.clear_param_store()  # Both packages count their names in the store from zero.
        own = task(package, case, work)
        tasks[name] = lambda own=own: (pyro.clear_param_store(), own())
    return take_turns(tasks, NETWORKS[case])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder:
        released = import_release(parser.parse_args().commit, folder)
        jobs = {f"{c}/{w}": partial(measure, released, c, w) for c in NETWORKS for w in WORK}
        Results("release").ensure_all(jobs)


if __name__ == "__main__":
    main()
