"""Where the default spread shrinks, against leaving it at its largest. Validation images only.

python -m benchmarks.images.spread
"""

import argparse
from functools import partial
from typing import Any

import torch

from pyro_empatch import EnsemblePatchGuide, fit

from ..results import Results
from .data import load_splits
from .defaults import validate
from .methods import lifted, plain_network
from .problem import Problem

# Network, training rows, epochs, and for a retrofit the rate of the MAP network that it patches.
CASES = {
    "22 layers": ("small22", 5000, 10, None),
    "50,000 rows": ("small", 50_000, 8, None),
    "Frozen, slightly overconfident": ("small", 10_000, 15, 8e-2),
    "Frozen, very overconfident": ("small", 10_000, 15, 2e-2),
}
GUIDES: dict[str, dict[str, Any]] = {
    "K=1": {"num_components": 1},
    "default": {},
    "init_spread=0.45": {"init_spread": 0.45},
}


def measure(case: str, name: str, seed: int) -> dict[str, float]:
    network, rows, epochs, map_lr = CASES[case]
    splits = load_splits(
        "fashion-mnist", None, num_train=rows, num_validation=10_000, augment=False
    )
    problem = Problem(f"spread-{network}-{rows}", splits, network, epochs)
    torch.manual_seed(seed)
    if map_lr is None:
        net = problem.build()
    else:
        net, epochs = plain_network(problem, seed, map_lr)[0].requires_grad_(False), 3
    model = lifted(problem, net)
    torch.manual_seed(seed)
    guide = EnsemblePatchGuide(model, **GUIDES[name])
    if map_lr is None or name != "K=1":  # A retrofit's control is the network as it was.
        fit(model, guide, problem.train_loader(), epochs=epochs, progress=False)
    return validate(problem, model, guide)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    Results("spread").ensure_all(
        {f"{case}/{name}/0": partial(measure, case, name, 0) for case in CASES for name in GUIDES}
    )
