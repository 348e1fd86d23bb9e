"""False alarms after each route to ``unfamiliarity``, from 300 training rows."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits

import pyro_empatch as ep

from .regressions import table
from .tasks import dense, train

TASKS, ROWS = ("digits", "concrete", "power-plant"), 300


def false_alarms(name: str, folder: Path, seed: int) -> dict[str, float]:
    """Where rows are held out, they are 300 more."""
    torch.manual_seed(seed)
    if name == "digits":
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        x, likelihood, outputs = x.float() / 16, "categorical", 10
    else:
        x, y = map(torch.cat, zip(*table(name, folder, seed, gap=False)[:3], strict=True))
        likelihood, outputs = "normal", 1
    rows, held, (new, _) = (
        (x[i], y[i]) for i in torch.randperm(len(y)).tensor_split([ROWS, 2 * ROWS])
    )
    net = train(dense(x.shape[1], 50, 50, outputs), rows, 1000)

    def fitted(**options: object) -> tuple[object, object]:
        model = ep.lift(dense(x.shape[1], 50, 50, outputs), likelihood, num_data=ROWS)
        ep.fit(
            model,
            guide := ep.EnsemblePatchGuide(model),
            rows,
            epochs=100,
            progress=False,
            **options,
        )
        return model, guide

    routes = {
        "`fit`": fitted,
        "`fit`, with a holdout": lambda: fitted(holdout=held),
        "`retrofit`": lambda: ep.retrofit(net, likelihood, rows, progress=False),
        "`retrofit`, with a holdout": lambda: ep.retrofit(
            net, likelihood, rows, held, progress=False
        ),
        "`retrofit`, without targets": lambda: ep.retrofit(
            net, likelihood, rows[0], progress=False
        ),
    }
    return {
        route: float((ep.predict(*make(), new).unfamiliarity > 0.95).float().mean())
        for route, make in routes.items()
    }
