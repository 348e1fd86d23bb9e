"""A ResNet of 110 layers with the default guide: the loss falls, and the components stay apart.

python -m benchmarks.images.deep
"""

import argparse
from functools import partial
from typing import Any

import torch

from models import CifarResNet
from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift
from pyro_empatch.training import Epoch

from ..results import Results
from .data import load_splits, loader

ROWS, EPOCHS = 3000, 16


def measure(num_components: int, spread: float | None = None) -> dict[str, Any]:
    torch.manual_seed(0)
    splits = load_splits("fashion-mnist", None, num_train=ROWS, num_validation=2000, augment=False)
    net = CifarResNet(110, 10, 1, widths=(8, 8, 16, 32), strides=(2, 1, 2, 2))
    model = lift(net, "categorical", num_data=ROWS)
    guide = EnsemblePatchGuide(model, num_components, init_spread=spread)
    spreads = []

    def note_spread(_: Epoch | None = None) -> None:
        gains = [
            m for m in guide.components().items() if m[0].endswith("weight") and m[1].dim() == 2
        ]
        each = torch.stack([means.var(0, correction=0).mean().sqrt() for _, means in gains])
        spreads.append({"median": each.median().item(), "least": each.min().item()})

    note_spread()
    data = loader(splits.train, 64, shuffle=True)
    history = fit(model, guide, data, epochs=EPOCHS, callbacks=[note_spread], progress=False)
    scores = evaluate(model, guide, loader(splits.validation, 250), num_samples=10)
    return {"nll": history.nll, "spread": spreads, "validation": scores}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    runs = {"K=5": (5,), "K=5, init_spread=0.15": (5, 0.15), "K=1": (1,)}
    Results("deep").ensure_all({name: partial(measure, *run) for name, run in runs.items()})
