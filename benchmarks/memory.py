"""Peak memory, with each measurement in a process of its own. For Linux.

python -m benchmarks.memory

A figure is the process's peak resident memory, less what it held before the network was built.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pyro.infer.autoguide import AutoNormal

from models import torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, fit, lift
from pyro_empatch.network import init_to_network

from .results import Results
from .speed import plain_epoch

BATCH = 16
METHODS = ("plain", "ours", "no average", "AutoNormal")


def peak() -> float:
    """In MiB. Unlike getrusage's, this peak is not inherited from the parent process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def training(depth: str, method: str) -> None:
    x, y = torch.randn(2 * BATCH, 3, 224, 224), torch.randint(1000, (2 * BATCH,))
    net = torchvision_resnet(int(depth))
    if method == "plain":
        plain_epoch(net, x, y, BATCH)()
        return
    model = lift(
        net, "categorical", num_data=len(x), sites="all" if method == "AutoNormal" else "patch"
    )
    guide: Any
    if method == "AutoNormal":
        guide = AutoNormal(model, init_loc_fn=init_to_network, init_scale=1e-3)
    else:
        guide = EnsemblePatchGuide(model)
    options = {"batch_size": BATCH, "holdout": None, "average": method == "ours"}
    fit(model, guide, (x, y), epochs=1, lr=1e-4, progress=False, **options)


def in_new_process(key: str) -> float:
    # Without this, glibc keeps freed blocks, and the peak depends on how they happen to fragment.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.memory", "--measure", key]
    return float(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", help="print one figure, in MiB, from this process")
    key = parser.parse_args().measure
    if key:
        import torchvision  # noqa: F401

        torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much of torch.
        before = peak()
        training(*key.split("/")[1:])
        print(peak() - before)
        return
    keys = [f"training/{d}/{m}" for d in (18, 50) for m in METHODS]
    Results("memory").ensure_all({key: partial(in_new_process, key) for key in keys})


if __name__ == "__main__":
    main()
