"""Peak memory, with each measurement in a process of its own. For Linux.

python -m benchmarks.memory

A figure is the process's peak resident memory, less what it held before the network was built.
"""

import argparse
import os
import resource
import subprocess
import sys
from functools import partial
from typing import Any

import torch
from pyro.infer.autoguide import AutoNormal

from models import CifarResNet, torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, fit, lift, predict
from pyro_empatch.network import init_to_network

from .results import Results
from .speed import plain_epoch

BATCH = 16


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def training(depth: str, method: str) -> None:
    x, y = torch.randn(2 * BATCH, 3, 224, 224), torch.randint(1000, (2 * BATCH,))
    net = torchvision_resnet(int(depth))
    if method == "plain":
        plain_epoch(net, x, y, BATCH)()
        return
    model = lift(net, "categorical", num_data=len(x), sites="patch" if method == "ours" else "all")
    guide: Any = EnsemblePatchGuide(model) if method == "ours" else None
    guide = guide or AutoNormal(model, init_loc_fn=init_to_network, init_scale=1e-3)
    fit(model, guide, (x, y), epochs=1, lr=1e-4, batch_size=BATCH, progress=False)


def predicting(batches: str, draws: str) -> None:
    model = lift(CifarResNet(8), "categorical", num_data=1)
    stream = ([torch.randn(256, 3, 16, 16)] for _ in range(int(batches)))
    predict(model, EnsemblePatchGuide(model), stream, num_samples=int(draws))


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
        task, *arguments = key.split("/")
        {"training": training, "predicting": predicting}[task](*arguments)
        print(peak() - before)
        return
    keys = [f"training/{d}/{m}" for d in (18, 50) for m in ("plain", "ours", "AutoNormal")]
    keys += ["predicting/2/10", "predicting/2/100", "predicting/20/10"]
    Results("memory").ensure_all({key: partial(in_new_process, key) for key in keys})


if __name__ == "__main__":
    main()
