"""Whole fits, gathered into one guide."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._program.arguments import Model
from .mixture import Mixture, Weights


class GuideEnsemble(nn.Module):
    """What ``gather`` returns: ``members`` as ``(model, guide)`` pairs, and their ``weights``."""

    weights: Tensor

    def __init__(self, members: list[tuple[Model, object]], weights: Tensor) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("weights", weights)
        parts = (part for pair in members for part in pair if isinstance(part, nn.Module))
        self._parts = nn.ModuleList(dict.fromkeys(parts))

    def forward(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "Each member of an ensemble has its own model, which Pyro's own tools cannot switch "
            "between. Use predict, evaluate or to_arviz, or train ensemble.members one by one."
        )

    def __repr__(self) -> str:
        weights = torch.round(self.weights, decimals=3).tolist()
        return f"GuideEnsemble: {len(self.members)} fits, weights {weights}"


def gather(
    fits: Iterable[Model | tuple[Model, object]], *, weights: Weights = None
) -> GuideEnsemble:
    """Gather fitted guides into one that ``predict``, ``evaluate`` and ``to_arviz`` accept.

    Each of ``fits`` is an autoguide, or a ``(model, guide)`` pair. Every member predicts with its
    own model, and so with its own backbone and statistics. ``weights`` are equal by default.
    """
    pairs = []
    for item in fits:
        model, guide = item if isinstance(item, tuple) else (getattr(item, "model", None), item)
        if model is None or isinstance(guide, GuideEnsemble):
            raise TypeError(
                "Each fit must be a single guide that knows its model, or a (model, guide) pair."
            )
        pairs.append((model, guide))
    if not pairs:
        raise ValueError("There is nothing to gather. Pass at least one fitted guide.")
    return GuideEnsemble(pairs, Mixture(len(pairs), weights, 0.0).weights.clone())
