"""Each method's name, and the settings among which it is tuned."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from . import methods

Options = dict[str, Any]

ENSEMBLE, OURS = "Deep ensemble of 5", "Ours, no temperature"
TUNED: dict[str, Callable[..., methods.Fitted]] = {
    "MAP": methods.point_estimate,
    "MAP, temperature": methods.temperature_scaling,
    "Last-layer Laplace": methods.last_layer_laplace,
    "MC dropout": methods.mc_dropout,
    "AutoNormal, all weights": partial(methods.auto_normal, sites="all"),
    "AutoNormal, patch": partial(methods.auto_normal, sites="patch"),
    ENSEMBLE: methods.deep_ensemble,
    OURS: methods.ensemble_patch,
}
METHODS = list(TUNED)


def _every(**values: tuple[float, ...]) -> list[Options]:
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


_FROM_MAP = ("MAP", "MAP, temperature", "Last-layer Laplace")
GRIDS: dict[str, dict[str, list[Options]]] = {
    "full": {
        **dict.fromkeys(_FROM_MAP, _every(lr=(5e-4, 1e-3, 3e-3, 1e-2, 2e-2, 4e-2, 8e-2, 0.16))),
        "MC dropout": _every(lr=(1e-2, 2e-2, 4e-2), block=(0.1, 0.2, 0.3), head=(0.2,))
        + _every(lr=(2e-2,), block=(0.1, 0.2, 0.3), head=(0.0,)),
        "AutoNormal, all weights": _every(lr=(3e-3, 1e-2, 2e-2), scale=(1e-6, 1e-4)),
        "AutoNormal, patch": _every(lr=(1e-2, 2e-2, 4e-2), scale=(1e-2, 1e-1)),
        ENSEMBLE: _every(lr=(1e-2, 2e-2, 4e-2, 8e-2)),
        OURS: _every(lr=(2e-2, 4e-2)),
    },
    # For long runs. The ensemble has no grid here, and so takes MAP's rate.
    "short": {
        **dict.fromkeys(_FROM_MAP, _every(lr=(3e-3, 1e-2))),
        OURS: _every(lr=(1e-2,)),
        "MC dropout": _every(lr=(3e-3, 1e-2), block=(0.05,), head=(0.0,))
        + _every(lr=(3e-3,), block=(0.1,), head=(0.1,)),
        "AutoNormal, all weights": _every(lr=(1e-3, 3e-3), scale=(1e-6,)),
        "AutoNormal, patch": _every(lr=(3e-3, 1e-2), scale=(1e-2,)),
    },
}


def tuned_as(method: str, grid: dict[str, list[Options]]) -> str:
    """The method whose chosen settings ``method`` runs with."""
    return method if method in grid else "MAP"
