"""Default fits with held-out rows, and a posterior guide, in the public API of 9884617.

To pin them, with that release's code first on the path: python -m tests.release.defaults FOLDER.
"""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn

from pyro_empatch import EnsemblePatchGuide, fit, lift, save

from . import cases
from .record import dump, interrupt

X = (torch.arange(2400.0) ** 2 % 1009).sin().view(600, 4)
LABELS, VALUES = X[:, :3].argmax(1), X[:, 0] - 2 * X[:, 1] + 0.3 * X[:, 2] * X[:, 3]


def default(likelihood="categorical", **options):
    net = nn.Sequential(
        *(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 5), nn.Tanh()),
        nn.Linear(5, 3 if likelihood == "categorical" else 1),
    )
    model = lift(net, likelihood, num_data=len(X), **options)
    return model, EnsemblePatchGuide(model)


def low_rank(**options):
    model = default()[0]
    return model, EnsemblePatchGuide(model, 3, **options)


def posterior():
    return cases.regression, EnsemblePatchGuide.posterior(cases.regression, 8)


FILES = {
    "default": (default, LABELS),
    "default-centred": (lambda: default("normal", prior_centre="start"), VALUES),
    "posterior": (posterior, VALUES),
}


def run(pair, y, path, **options):
    """Six epochs, of which the checkpoint holds three."""
    return fit(*pair, (X, y), epochs=6, checkpoint=path, progress=False, **options)


def record(folder):
    expected = {}
    for name, (build, y) in FILES.items():
        torch.manual_seed(0)
        pair = build()
        if name == "posterior":
            fit(*pair, (X, y), progress=False)
        else:
            run(pair, y, folder / f"{name}-finished.safetensors")
            with contextlib.suppress(KeyboardInterrupt):
                run(build(), y, folder / f"{name}-halfway.safetensors", callbacks=[interrupt])
        save(folder / f"{name}.safetensors", *pair)
        expected[name] = cases.predicted(*pair).tolist()
    fit(*(pair := low_rank(gains="both", rank=2)), (X, LABELS), epochs=3, progress=False)
    save(folder / "low-rank.safetensors", *pair)
    expected["low-rank"] = cases.predicted(*pair).tolist()
    dump(folder / "defaults.json", expected)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
